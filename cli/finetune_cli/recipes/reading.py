"""Reads a recipe, or a JSON file that it names."""

from pathlib import Path
from typing import Any

from finetune_api.manifest_errors import invalid
from finetune_api.manifest_files import read_documents


def read_mapping(path: Path, overridden: list[str] | None = None) -> dict[Any, Any]:
    """The last of two equal keys counts, as in the tools themselves. The earlier one is added to `overridden`."""
    documents = read_documents(path, [] if overridden is None else overridden)
    documents = [document for document in documents if document is not None]
    if len(documents) != 1 or not isinstance(documents[0], dict):
        raise invalid(f"{path} must hold one mapping of keys to values")
    return documents[0]
