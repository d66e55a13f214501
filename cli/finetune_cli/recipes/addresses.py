"""Turns the paths and hub names of a recipe into the addresses of a manifest."""

# pathlib raises an error for a name that is too long or an unknown ~user, and follows links, which can lose a suffix.
# ruff: noqa: PTH100, PTH110, PTH111

import os
import re
from pathlib import Path

from finetune_cli.recipes.sorting import Conversion

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?")
_DATA_FILE = re.compile(r".*\.(jsonl?|csv|tsv|parquet|arrow|txt)(\.gz|\.zst)?", re.IGNORECASE | re.DOTALL)


def find(conversion: Conversion, path: str) -> Path | None:
    """Returns the existing file or folder that a recipe names.

    Both tools read paths from the working directory. Their recipes tend to lie below it, so the folders around the
    recipe are tried next.
    """
    folders = [Path.cwd(), *Path(os.path.abspath(conversion.recipe)).parents]
    candidates = (folder / os.path.expanduser(path) for folder in folders)
    return next((candidate for candidate in candidates if os.path.exists(candidate)), None)


def local_address(conversion: Conversion, path: str | Path) -> str:
    """Returns a path as the manifest must spell it: relative if it lies in the manifest's folder, or else absolute."""
    absolute = Path(os.path.abspath(os.path.expanduser(path)))
    folder = os.path.abspath(conversion.folder)
    return f"./{absolute.relative_to(folder)}" if absolute.is_relative_to(folder) else str(absolute)


def address(conversion: Conversion, name: str, hub: str = "hf://") -> str:
    """Returns the address of a model or a dataset. As in both tools, an existing path wins over a name on the hub."""
    if "://" in name:
        return name
    if found := find(conversion, name):
        return local_address(conversion, found)
    return hub + name if _HUB_NAME.fullmatch(name) and not is_data_file(name) else local_address(conversion, name)


def is_data_file(name: str) -> bool:
    return bool(_DATA_FILE.fullmatch(name))
