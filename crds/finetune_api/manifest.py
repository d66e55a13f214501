"""A FineTuneJob manifest file, read for the command line."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from finetune_api import API_VERSION, KIND
from finetune_api.manifest_errors import invalid, unknown_field, validated
from finetune_api.manifest_files import STANDARD_INPUT, read_documents
from finetune_api.spec.job import FineTuneJobSpec

_TOP_LEVEL_FIELDS = ("apiVersion", "kind", "metadata", "spec", "status")
_PATH_FIELDS = {"model": ("uri", "cacheUri"), "dataset": ("uri", "evalUri"), "output": ("uri",)}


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


def load_manifest(path: Path) -> Manifest:
    """Read the one FineTuneJob in a YAML or JSON file, or with - on standard input. Other objects are ignored."""
    documents = read_documents(path)
    document = _only_job(path, documents)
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
    others = tuple(str(other.get("kind")) for other in documents if isinstance(other, dict) and other is not document)
    return Manifest(str(name), metadata.get("namespace"), spec, document, others)


def _only_job(path: Path, documents: list[Any]) -> dict[str, Any]:
    jobs = [document for document in documents if isinstance(document, dict) and document.get("kind") == KIND]
    if not jobs:
        raise invalid(f"{path} holds no object with 'kind: {KIND}'")
    if len(jobs) > 1:
        raise invalid(f"{path} holds {len(jobs)} {KIND} objects; give each its own file")
    return jobs[0]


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
    places = [(wire[section], field) for section, fields in _PATH_FIELDS.items() for field in fields]
    places += [(source, "uri") for source in wire["dataset"].get("mix", ())]
    for section, field in places:
        uri = section.get(field)
        if uri and "://" not in uri:
            path = Path(uri).expanduser() if uri.startswith("~/") else Path(uri)
            section[field] = str(folder / path)
    return validated(wire)
