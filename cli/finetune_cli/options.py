"""Options that several commands share."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

if TYPE_CHECKING:
    from finetune_api.manifest import Manifest


class Format(StrEnum):
    TEXT = "text"
    JSON = "json"
    YAML = "yaml"


ManifestFile = Annotated[Path, typer.Option("--filename", "-f", help="The manifest, or - for standard input.")]
Mounts = Annotated[
    list[str] | None,
    typer.Option("--mount", metavar="CLAIM=DIR", help="Use a local folder in place of a claim (PVC). May be repeated."),
]
Settings = Annotated[
    list[str] | None,
    typer.Option("--set", metavar="PATH=VALUE", help="Override a field of spec; null removes it. May be repeated."),
]
NewOutput = Annotated[
    bool,
    typer.Option(
        "--new-output", help="If the output holds another run, use the first free one of URI-2, URI-3 and so on."
    ),
]
Processes = Annotated[
    int | None, typer.Option(min=1, max=1024, help="The number of ranks. By default, one per GPU, or one on CPU.")
]
TrustCode = Annotated[bool, typer.Option("--trust-remote-code", help="Run the Python code that ships with the model.")]
OutputFormat = Annotated[
    Format, typer.Option("--output", "-o", help="The output format. json and yaml print only the result.")
]


def read_manifest(file: Path, settings: list[str] | None) -> "Manifest":
    from finetune_api.manifest import load_manifest
    from finetune_api.overrides import parse_override

    return load_manifest(file, [parse_override(setting) for setting in settings or ()])


def parse_mounts(mounts: list[str] | None) -> dict[str, str]:
    """Returns the absolute folder of each claim."""
    folders = {}
    for mount in mounts or ():
        claim, _, folder = mount.partition("=")
        if not claim or not folder:
            raise typer.BadParameter(f"{mount!r} is not CLAIM=DIR", param_hint="--mount")
        folders[claim] = str(Path(folder).expanduser().resolve())
    return folders
