"""Column names: defaults, deduplication and lookup."""

import difflib
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from curvecast.core.errors import InvalidInput


def make_default_names(n_columns: int) -> tuple[str, ...]:
    """Return column_1 to column_`n_columns`."""
    return tuple(f"column_{number}" for number in range(1, n_columns + 1))


def deduplicate_names(raw_names: Iterable[str]) -> tuple[str, ...]:
    """Strip `raw_names`, and suffix each repeated name with its column's number."""
    names = [name.strip() for name in raw_names]
    used_column_names, seen = set(names), set()
    for index, name in enumerate(names):
        if name in seen:
            new_name = f"{name or 'column'}_{index + 1}"
            while new_name in used_column_names:
                new_name += "_"
            used_column_names.add(new_name)
            names[index] = new_name
        seen.add(name)
    return tuple(names)


class NameIndex:
    """Looks up a name exactly, or else ignoring case, spaces and underscores."""

    def __init__(self, names: Sequence[str]) -> None:
        self._names = names
        self._exact = {name: index for index, name in enumerate(names)}
        self._normalized: dict[str, list[int]] = defaultdict(list)
        for index, name in enumerate(names):
            self._normalized[_normalize_name(name)].append(index)

    def find_all(self, name: str) -> list[int]:
        """Return the indices of the names that match `name`."""
        if name in self._exact:
            return [self._exact[name]]
        return self._normalized.get(_normalize_name(name), [])

    def find(self, name: str, option: str, noun: str = "column") -> int:
        """Return the index of the only match of `name`, or raise `InvalidInput`.

        `option` and `noun` are for the error message, which suggests the closest name.
        """
        matches = self.find_all(name)
        if len(matches) == 1:
            return matches[0]
        if matches:
            candidates = format_samples([self._names[index] for index in matches])
            raise InvalidInput(f"`{option}` {name!r} matches {candidates}. Give the exact name.")
        nearest = difflib.get_close_matches(_normalize_name(name), self._normalized, n=1)
        suggestion = self._names[self._normalized[nearest[0]][0]] if nearest else None
        hint = f" Did you mean {suggestion!r}?" if nearest else ""
        raise InvalidInput(
            f"`{option}` names {name!r}, but there is no such {noun}.{hint} "
            f"The {noun}s are {format_samples(self._names, 12)}."
        )


def format_samples(texts: Sequence[str], max_count: int = 5) -> str:
    """Return the first `max_count` of `texts`, quoted and truncated, for a message."""
    truncated = (text if len(text) <= 80 else text[:77] + "..." for text in texts[:max_count])
    joined = ", ".join(map(repr, truncated))
    return joined if len(texts) <= max_count else f"{joined} and {len(texts) - max_count:,} more"


def _normalize_name(name: str) -> str:
    return re.sub(r"[\s_]+", "", unicodedata.normalize("NFKC", name).casefold())
