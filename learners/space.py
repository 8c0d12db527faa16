"""Hyper-parameter search spaces. A search sees each value as a position from 0 to 1."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

Point = Mapping[str, float]


@dataclass(frozen=True)
class Range:
    """The numbers from `low` to `high`, on a log scale if `log`, and integers if `is_integer`."""

    low: float
    high: float
    log: bool = True
    is_integer: bool = False

    def get_value(self, position: float) -> float:
        """Return the value at `position`."""
        low, high = self._apply_scale(self.low), self._apply_scale(self.high)
        scaled = low + position * (high - low)
        value = math.exp(scaled) if self.log else scaled
        # Rounded, so that nearly equal values are one candidate and are evaluated once.
        return round(value) if self.is_integer else float(f"{value:.2g}")

    def get_position(self, value: Any) -> float:
        """Return the position of `value`, or 0.5 for a non-numeric value such as "auto"."""
        if not isinstance(value, int | float):
            return 0.5
        low, high = self._apply_scale(self.low), self._apply_scale(self.high)
        return (self._apply_scale(min(max(value, self.low), self.high)) - low) / (high - low)

    def _apply_scale(self, value: float) -> float:
        return math.log(value) if self.log else value


@dataclass(frozen=True)
class Choice:
    """A categorical hyper-parameter."""

    options: tuple[Any, ...]

    def get_value(self, position: float) -> Any:
        """Return the option at `position`."""
        return self.options[min(int(position * len(self.options)), len(self.options) - 1)]

    def get_position(self, value: Any) -> float:
        """Return the position of `value`, or of the first option if it is not an option."""
        value = tuple(value) if isinstance(value, list) else value  # JSON has no tuples.
        index = self.options.index(value) if value in self.options else 0
        return (index + 0.5) / len(self.options)


Space = Mapping[str, Range | Choice]
"""Any combination must be valid. A single choice for the iteration parameter sets the length of
the learning curve; choosing the best iteration on it needs no further training."""


def get_params_at(space: Space, point: Point) -> dict[str, Any]:
    """Return the hyper-parameter values at `point` in `space`."""
    return {name: axis.get_value(point[name]) for name, axis in space.items()}


def get_tunable_params(space: Space) -> list[str]:
    """Return the names of the hyper-parameters in `space` that have more than one value."""
    return [n for n, axis in space.items() if isinstance(axis, Range) or len(axis.options) > 1]
