"""A FineTuneJob manifest file, read for the command line."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from finetune_api import API_VERSION, KIND
from finetune_api.chat_templates import template_address
from finetune_api.manifest_errors import invalid, unknown_field, validated
from finetune_api.manifest_files import STANDARD_INPUT, read_documents
from finetune_api.overrides import Override, overridden
from finetune_api.spec.job import FineTuneJobSpec

_TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_PATH_FIELDS: dict[str, tuple[str, ...]] = {
    "model": ("uri", "cacheUri"),
    "teacher": ("uri",),
    "dataset": ("uri", "evalUri"),
    "code": ("uri",),
    "output": ("uri",),
}


@dataclass(frozen=True)
class Manifest:
    name: str
    namespace: str | None
    spec: FineTuneJobSpec
    """The validated spec. Its plain paths have been made absolute, relative to the manifest's folder."""
    document: dict[str, Any]
    """The object as it was written, to send to the API server."""
    other_objects: tuple[str, ...] = ()
    """The kinds of the file's other objects."""

    @property
    def has_generated_name(self) -> bool:
        """Whether the manifest uses generateName, in which case `name` is not the name that the job will get."""
        metadata = self.document.get("metadata") or {}
        return "generateName" in metadata and "name" not in metadata

    def renamed(self, name: str) -> "Manifest":
        metadata = (self.document.get("metadata") or {}) | {"name": name}
        return replace(self, name=name, document=self.document | {"metadata": metadata})


def load_manifest(path: Path, overrides: Sequence[Override] = ()) -> Manifest:
    """Reads the only FineTuneJob in a YAML or JSON file, or on standard input if the path is `-`.

    Only the kinds of the file's other objects are kept.
    """
    jobs, others = read_objects(path)
    if len(jobs) > 1:
        raise invalid(f"{path} holds {len(jobs)} {KIND} objects; only `submit` takes several")
    manifest = to_manifest(overridden(jobs[0], overrides), path)
    return replace(manifest, other_objects=tuple(str(other.get("kind")) for other in others))


def read_objects(path: Path) -> tuple[list[dict[str, Any]], list[dict[str, Any]]]:
    """Returns the file's FineTuneJobs, of which there is at least one, and its other objects."""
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
    """Yields (field path, section, key in the section) for each URI of a valid spec that has no scheme."""
    sections = [(f"spec.{name}", spec.get(name) or {}, keys) for name, keys in _PATH_FIELDS.items()]
    mix = spec["dataset"].get("mix") or ()
    sections += [(f"spec.dataset.mix[{index}]", source, ("uri",)) for index, source in enumerate(mix)]
    graders = spec.get("graders") or ()
    sections += [(f"spec.graders[{index}]", grader, ("model",)) for index, grader in enumerate(graders)]
    if template_address(spec["model"].get("chatTemplate")):
        sections.append(("spec.model", spec["model"], ("chatTemplate",)))
    for name, section, keys in sections:
        for key in keys:
            if section.get(key) and "://" not in section[key]:
                yield f"{name}.{key}", section, key


def _items(document: Any) -> list[Any]:
    """Returns the objects in a document, unwrapping the List in which `kubectl get -o yaml` puts several."""
    is_list = isinstance(document, dict) and document.get("kind") == "List" and isinstance(document.get("items"), list)
    return document["items"] if is_list else [document]


def _without_nulls(spec: Any) -> Any:
    """Drops null sections and fields, because the API server treats a field with no value as absent."""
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
