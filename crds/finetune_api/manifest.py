"""A FineTuneJob manifest file, read for the command line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from finetune_api import API_VERSION, KIND
from finetune_api.manifest_errors import invalid, unknown_field, validated
from finetune_api.manifest_files import STANDARD_INPUT, read_documents
from finetune_api.overrides import Override, overridden
from finetune_api.spec.job import FineTuneJobSpec

_TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_PATH_FIELDS: dict[str, tuple[str, ...]] = {
    "model": ("uri", "cacheUri"),
    "dataset": ("uri", "evalUri"),
    "output": ("uri",),
}


@dataclass(frozen=True)
class Manifest:
    name: str
    namespace: str | None
    spec: FineTuneJobSpec
    """Plain paths in it are absolute, resolved from the manifest's folder."""
    document: dict[str, Any]
    """The object as it was written, to send to the API server."""
    other_objects: tuple[str, ...] = ()
    """The kinds of the file's other objects."""

    @property
    def has_generated_name(self) -> bool:
        """Whether the API server names the job, so that `name` is not the job's."""
        metadata = self.document.get("metadata") or {}
        return "generateName" in metadata and "name" not in metadata

    def renamed(self, name: str) -> "Manifest":
        metadata = (self.document.get("metadata") or {}) | {"name": name}
        return replace(self, name=name, document=self.document | {"metadata": metadata})


def load_manifest(path: Path, overrides: Sequence[Override] = ()) -> Manifest:
    """Read the one FineTuneJob in a YAML or JSON file, or with - on standard input. Other objects are ignored."""
    jobs, others = read_objects(path)
    if len(jobs) > 1:
        raise invalid(f"{path} holds {len(jobs)} {KIND} objects; only `submit` takes several")
    manifest = to_manifest(overridden(jobs[0], overrides), path)
    return replace(manifest, other_objects=tuple(str(other.get("kind")) for other in others))


def read_objects(path: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """The file's FineTuneJobs, of which there is at least one, and its other objects."""
    objects = [item for document in read_documents(path) for item in _items(document) if isinstance(item, dict)]
    jobs = [item for item in objects if item.get("kind") == KIND]
    if not jobs:
        raise invalid(f"{path} holds no object with 'kind: {KIND}'")
    return jobs, [item for item in objects if item.get("kind") != KIND]


def to_manifest(document: dict[str, Any], path: Path = STANDARD_INPUT) -> Manifest:
    """Validates a FineTuneJob that was read from `path`."""
    for key in document:
        if key not in _TOP_LEVEL_FIELDS:
            raise invalid(unknown_field(str(key), list(_TOP_LEVEL_FIELDS)), str(key))
    if document.get("apiVersion") != API_VERSION:
        raise invalid(f"must be {API_VERSION}", "apiVersion")
    metadata = document.get("metadata") or {}
    if not isinstance(metadata, dict):
        raise invalid("must be a mapping, such as {name: my-job}", "metadata")
    spec = validated(_without_nulls(document.get("spec") or {}))
    spec = _with_absolute_paths(spec, path.absolute().parent)
    name = metadata.get("name") or ("job" if path == STANDARD_INPUT else path.stem)
    return Manifest(str(name), metadata.get("namespace"), spec, document)


def plain_paths(spec: dict[str, Any]) -> Iterator[tuple[str, dict[str, Any], str]]:
    """For each address of a valid spec that has no scheme: its field's path, its section and its key there."""
    sections = [(f"spec.{name}", spec[name], keys) for name, keys in _PATH_FIELDS.items()]
    mix = spec["dataset"].get("mix") or ()
    sections += [(f"spec.dataset.mix[{index}]", source, ("uri",)) for index, source in enumerate(mix)]
    for name, section, keys in sections:
        for key in keys:
            if section.get(key) and "://" not in section[key]:
                yield f"{name}.{key}", section, key


def _items(document: Any) -> list[Any]:
    """`kubectl get -o yaml` wraps several objects in a List."""
    is_list = isinstance(document, dict) and document.get("kind") == "List" and isinstance(document.get("items"), list)
    return document["items"] if is_list else [document]


def _without_nulls(spec: Any) -> Any:
    """The API server treats a field with no value as absent."""
    if not isinstance(spec, dict):
        return spec
    # Treating an empty `lora:` as absent would silently train all weights.
    if spec.get("lora", {}) is None:
        raise invalid("is empty; write lora: {} for the defaults, or remove the line", "spec.lora")
    return {
        name: {k: v for k, v in section.items() if v is not None} if isinstance(section, dict) else section
        for name, section in spec.items()
        if section is not None
    }


def _with_absolute_paths(spec: FineTuneJobSpec, folder: Path) -> FineTuneJobSpec:
    wire = spec.model_dump(exclude_unset=True)
    for _, section, key in plain_paths(wire):
        uri = section[key]
        section[key] = str(folder / (Path(uri).expanduser() if uri.startswith("~/") else uri))
    return validated(wire)
