"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

import typer


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    YAML = "yaml"


ManifestFile = Annotated[Path, typer.Option("--filename", "-f", help="The manifest, or - for standard input.")]
Mounts = Annotated[
    list[str] | None,
    typer.Option("--mount", metavar="CLAIM=DIR", help="A folder that stands in for a claim. May be repeated."),
]
OutputFormat = Annotated[Format, typer.Option("--output", "-o", help="With json or yaml, print only that object.")]


def parse_mounts(mounts: list[str] | None) -> dict[str, str]:
    """The absolute folder of each claim."""
    folders = {}
    for mount in mounts or ():
        claim, _, folder = mount.partition("=")
        if not claim or not folder:
            raise typer.BadParameter(f"{mount!r} is not CLAIM=DIR", param_hint="--mount")
        folders[claim] = str(Path(folder).expanduser().resolve())
    return folders
