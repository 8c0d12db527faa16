"""An encoded, split table as files, from which each rank memory-maps only its own rows."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from curvecast.core.arrays import Array
from curvecast.core.files import write_atomically
from curvecast.runtime.mpi_cleanup import remove_orphaned_mpi_files
from curvecast.tabular.dataset import Dataset
from curvecast.tabular.target_scale import TargetScale


@dataclass(frozen=True)
class StagingDirectory:
    path: Path

    @property
    def blend_path(self) -> Path:
        return self.path / "blend.curvecast"

    @property
    def intervals_path(self) -> Path:
        return self.path / "intervals.npz"

    @property
    def encoder_json(self) -> str:
        return (self.path / "encoder.json").read_text(encoding="utf-8")

    @property
    def encoding_seconds(self) -> float:
        """The time to encode the training rows, which counts as training time in every trial."""
        return self._read_metadata()["encoding_seconds"]

    def load_rows(self, subset: str) -> Dataset:
        """Map the `train`, `validation` or `test` rows. Nothing is read until it is accessed."""
        metadata, paths = self._read_metadata(), (self.path / subset).iterdir()
        # Copy-on-write, since numba would compile a second time for a read-only array.
        arrays: dict[str, Any] = {p.stem: np.asarray(np.load(p, mmap_mode="c")) for p in paths}
        levels = np.array(metadata["levels"], np.int32)
        scale = TargetScale(**metadata["scale"])
        return Dataset(levels=levels, n_classes=metadata["n_classes"], scale=scale, **arrays)

    def save_rows(self, subset: str, rows: Dataset) -> None:
        # Never overwritten in place, since ranks may still map an earlier split's files.
        shutil.rmtree(directory := self.path / subset, ignore_errors=True)
        directory.mkdir()
        for name in ("features", "labels", "weights", "values"):
            if (array := getattr(rows, name)) is not None:
                np.save(directory / name, array)

    def save_metadata(self, encoder_json: str, train: Dataset, encoding_seconds: float) -> None:
        shape = {
            "levels": train.levels.tolist(),
            "n_classes": train.n_classes,
            "scale": vars(train.scale),
        }
        metadata = json.dumps(shape | {"encoding_seconds": encoding_seconds})
        (self.path / "metadata.json").write_text(metadata)
        (self.path / "encoder.json").write_text(encoder_json, encoding="utf-8")

    def save_intervals(self, content: bytes) -> None:
        with write_atomically(self.intervals_path) as path:  # The rank may be killed at any time.
            path.write_bytes(content)

    def load_array(self, name: str) -> Array:
        return np.load(self.path / f"{name}.npy")

    def save_array(self, name: str, array: ArrayLike) -> None:
        np.save(self.path / f"{name}.npy", array)

    def _read_metadata(self) -> dict[str, Any]:
        return json.loads((self.path / "metadata.json").read_text())


@contextmanager
def create_staging_directory(parent: Path) -> Iterator[StagingDirectory]:
    """Yield an empty staging directory in `parent`, after removing what crashed jobs left."""
    # Imported here, since the ranks do not need it.
    from curvecast.core.scratch import create_scratch_directory, iter_orphaned_directories

    remove_orphaned_mpi_files()
    list(iter_orphaned_directories(parent, "stage"))
    with create_scratch_directory(parent, "stage") as path:
        yield StagingDirectory(path)
