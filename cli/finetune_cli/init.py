"""`finetune init`: a commented manifest to start from."""

import json
import re
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_cli.output import print_note

_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_CHAT_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
_ENCODER = "hf://sentence-transformers/all-MiniLM-L6-v2"


def init(
    name: Annotated[str, typer.Argument(help="The job's name.")] = "my-job",
    model: Annotated[
        str | None, typer.Option(metavar="URI", help="The model to start from. By default, a small one.")
    ] = None,
    dataset: Annotated[str, typer.Option(metavar="URI", help="The training data.")] = "pvc://data/train.jsonl",
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Write the manifest of a classifier that predicts this column.")
    ] = None,
    output_uri: Annotated[
        str | None, typer.Option(metavar="URI", help="The output folder. By default pvc://models/NAME.")
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--filename", "-f", help="Write to this new file instead of standard output.")
    ] = None,
) -> None:
    """Write a commented manifest to start from."""
    if not _NAME.fullmatch(name):
        raise typer.BadParameter("use lower-case letters, digits, '-' and '.'", param_hint="NAME")
    values = {"name": name, "dataset": dataset, "output": output_uri or f"pvc://models/{name}"}
    values |= {"model": model or _ENCODER, "label": label} if label else {"model": model or _CHAT_MODEL}
    template = Template(
        files("finetune_cli").joinpath("classifier_template.yaml" if label else "template.yaml").read_text()
    )
    # A JSON string is a YAML string too, whatever it holds.
    text = template.substitute({key: json.dumps(value, ensure_ascii=False) for key, value in values.items()})
    if file is None:
        print(text, end="")
        return
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise JobError(Reason.INVALID_SPEC, f"cannot create {file}: {error.strerror}") from error
    print_note(f"Wrote {file}")
