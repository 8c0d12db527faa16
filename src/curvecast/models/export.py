"""Exports a model in its library's native format, with the feature encoding that it needs."""

import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from curvecast.core.errors import InvalidInput
from curvecast.core.learner_specs import get_learner_specs
from curvecast.models.blend import BLEND, BlendSpec
from curvecast.models.model_file import ModelFile, translate_load_errors
from curvecast.models.protocol import Artifacts, select_by_prefix, unpack_arrays
from curvecast.tabular.encoder import Encoder
from curvecast.tabular.transforms import OrdinalTransform


def export_native_model(model: Path, directory: Path, member: int | None = None) -> list[Path]:
    """Write the native file of `model` and `encoding.json` to `directory`; return their paths.

    From a blend, export the first fold's model of `member`. The default is the member with the
    largest weight among those that have a native format.
    """
    specs = get_learner_specs().items()
    native_files = {name: spec.native_file for name, spec in specs if spec.native_file}
    archive = ModelFile.read(model)
    with translate_load_errors():
        learner, artifacts = _select_member(archive, member, native_files)
        encoder = Encoder.from_json(archive.encoder)
    if (name := native_files.get(learner, "")) not in artifacts:
        raise InvalidInput(
            f"Only {', '.join(native_files)} have a format of their own, and only with no "
            f"reduction. This model is {learner}. Train one of them with `learner`."
        )
    encoding = {
        "learner": learner,
        **_describe_outputs(encoder, artifacts),
        "features": _describe_features(encoder),
        "recipes": json.loads(archive.encoder)["recipes"],
    }
    contents = {directory / name: artifacts[name]}
    contents[directory / "encoding.json"] = json.dumps(encoding, indent=2).encode()
    if existing := [path for path in contents if path.exists()]:
        raise InvalidInput(f"{existing[0]} exists already. Choose another `out`.")
    directory.mkdir(parents=True, exist_ok=True)
    for path, content in contents.items():
        path.write_bytes(content)
    return list(contents)


def _select_member(
    archive: ModelFile, member: int | None, native_files: Mapping[str, str]
) -> tuple[str, Artifacts]:
    if archive.learner != BLEND:
        return archive.learner, archive.artifacts
    members = BlendSpec.model_validate(archive.params).members
    learners = [entry.learner for entry in members]
    if member is None:
        paths = (f"{i}/0/{native_files.get(name)}" for i, name in enumerate(learners))
        member = next((i for i, path in enumerate(paths) if path in archive.artifacts), 0)
    if not 0 <= member < len(learners):
        raise InvalidInput(f"The members are numbered from 0 to {len(learners) - 1}.")
    return learners[member], select_by_prefix(f"{member}/0/", archive.artifacts)


def _describe_outputs(encoder: Encoder, artifacts: Artifacts) -> dict[str, object]:
    header = unpack_arrays(artifacts["model.npz"])
    if (scale := encoder.target_scale) is None:
        present_labels = np.flatnonzero(header["class_weights"])
        return {"classes": [encoder.classes[label] for label in present_labels]}
    offset, minimum = (
        scale.mean + scale.std * float(header["offset"]),
        0 if scale.is_non_negative else None,
    )
    return {"target": {"factor": scale.std, "offset": offset, "minimum": minimum}}


def _describe_features(encoder: Encoder) -> list[dict[str, object]]:
    features: list[dict[str, object]] = []
    for name, column in zip(encoder.feature_names, encoder.feature_columns, strict=True):
        transform = encoder.transforms.get(column)
        features.append({"name": name, "column": column})
        if isinstance(transform, OrdinalTransform):
            features[-1]["levels"] = list(transform.levels)
    return features
