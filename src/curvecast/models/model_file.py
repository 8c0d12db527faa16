"""The model file: a versioned zip archive of the frozen encoder and the model's artifacts."""

import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, BinaryIO
from zipfile import ZIP_STORED, BadZipFile, ZipFile, ZipInfo

from curvecast.core.errors import InvalidInput
from curvecast.metrics.metric import Metric
from curvecast.models.blend import BLEND, Blend, BlendSpec
from curvecast.models.protocol import Artifacts, Model, add_prefix
from curvecast.models.reductions import load_model

FORMAT_VERSION = 1
_ARTIFACT_PREFIX = "model/"
_VALIDATION_MEMBER, _INTERVALS_MEMBER = "validation.json", "intervals.npz"


@dataclass(frozen=True)
class ModelFile:
    """The contents of a model file."""

    learner: str
    params: Mapping[str, Any]
    """All hyper-parameters, so that a later change of a default cannot alter a saved model."""
    encoder: str
    """The encoder's JSON."""
    artifacts: Artifacts
    intervals: bytes | None = None
    """What `append_intervals` added."""

    def write(self, path: Path) -> None:
        """Write the archive to `path`. It has no timestamp, so equal models give equal bytes."""
        manifest = {"format": FORMAT_VERSION, "learner": self.learner, "params": self.params}
        members = {
            "curvecast.json": json.dumps(manifest, sort_keys=True).encode(),
            "encoder.json": self.encoder.encode(),
            **add_prefix(_ARTIFACT_PREFIX, dict(sorted(self.artifacts.items()))),
        }
        with ZipFile(path, "w") as archive:
            for name, content in members.items():
                archive.writestr(ZipInfo(name), content)

    @classmethod
    def read(cls, path: Path | BinaryIO) -> ModelFile:
        """Read the archive at `path`, or raise `InvalidInput` if it is not a model file."""
        with translate_load_errors(), _open_archive(path) as archive:
            return cls._read_archive(archive)

    @classmethod
    def _read_archive(cls, archive: ZipFile) -> ModelFile:
        manifest = json.loads(archive.read("curvecast.json"))
        if manifest["format"] > FORMAT_VERSION:
            raise InvalidInput(
                f"The model file has format {manifest['format']}, and this release reads up to "
                f"{FORMAT_VERSION}. Upgrade curvecast."
            )
        names = [name for name in archive.namelist() if name.startswith(_ARTIFACT_PREFIX)]
        artifacts = {name.removeprefix(_ARTIFACT_PREFIX): archive.read(name) for name in names}
        encoder = archive.read("encoder.json").decode()
        has_intervals = _INTERVALS_MEMBER in archive.namelist()
        intervals = archive.read(_INTERVALS_MEMBER) if has_intervals else None
        return cls(manifest["learner"], manifest["params"], encoder, artifacts, intervals)

    def load_model(self) -> Model:
        """Load the fitted model, or raise `InvalidInput` if its artifacts are damaged."""
        with translate_load_errors():
            if self.learner == BLEND:
                return Blend.load(BlendSpec.model_validate(self.params), self.artifacts)
            return load_model(self.learner, self.params, self.artifacts)


@dataclass(frozen=True)
class ValidationSummary:
    """The fields of a training report that the model file holds. None of them is a time."""

    validation_score: float | None = None
    metric: Metric | None = None
    estimated_by: str = "Not recorded in this model file."

    def append_to(self, path: Path) -> None:
        """Add the summary to the model file at `path`, without rewriting its other members."""
        _append_member(path, _VALIDATION_MEMBER, json.dumps(asdict(self)).encode())

    @classmethod
    def read(cls, path: Path | BinaryIO) -> ValidationSummary:
        """Return the summary in the model file at `path`, or the default if it has none."""
        with translate_load_errors(), _open_archive(path) as archive:
            if _VALIDATION_MEMBER not in archive.namelist():
                return cls()
            fields = json.loads(archive.read(_VALIDATION_MEMBER))
            return cls(fields["validation_score"], Metric(fields["metric"]), fields["estimated_by"])


def append_intervals(path: Path, content: bytes) -> None:
    """Add `content`, a serialized `IntervalModel`, to the model file at `path`."""
    _append_member(path, _INTERVALS_MEMBER, content)


def _append_member(path: Path, name: str, content: bytes) -> None:
    with ZipFile(path, "a") as archive:
        archive.writestr(ZipInfo(name), content)


@contextmanager
def _open_archive(path: Path | BinaryIO) -> Iterator[ZipFile]:
    with ZipFile(path) as archive:
        # Uncompressed members cannot take more memory than the size of the file.
        if any(member.compress_type != ZIP_STORED for member in archive.infolist()):
            raise BadZipFile("it was compressed again")
        yield archive


@contextmanager
def translate_load_errors() -> Iterator[None]:
    """Convert the errors that a damaged model file causes in the block to `InvalidInput`."""
    try:
        yield
    except InvalidInput, MemoryError:
        raise
    except Exception as error:  # Each library has its own errors for a file that it cannot read.
        raise InvalidInput(
            f"This is not a whole curvecast model file ({error}). "
            "Pass the file that `curvecast train --out` wrote."
        ) from error
