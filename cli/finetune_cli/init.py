"""`finetune init`: a commented manifest to start from, or one for another tool's recipe."""

import json
import re
import sys
from importlib.resources import files
from pathlib import Path
from string import Template
from typing import Annotated

import typer

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_cli.output import print_note

_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")
_JOB = "my-job"
_LONGEST_NAME = 40
_DATASET = "pvc://data/train.jsonl"
_CHAT_MODEL = "hf://HuggingFaceTB/SmolLM2-135M-Instruct"
_ENCODER = "hf://sentence-transformers/all-MiniLM-L6-v2"


def init(
    name: Annotated[
        str | None, typer.Argument(help="The job's name. By default my-job, or the name of the recipe's file.")
    ] = None,
    model: Annotated[
        str | None, typer.Option(metavar="URI", help="The model to start from. By default, a small one.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="URI", help=f"The training data. By default {_DATASET}.")
    ] = None,
    label: Annotated[
        str | None, typer.Option(metavar="COLUMN", help="Write the manifest of a classifier that predicts this column.")
    ] = None,
    output_uri: Annotated[
        str | None,
        typer.Option(metavar="URI", help="The output folder. By default pvc://models/NAME, or the recipe's own."),
    ] = None,
    file: Annotated[
        Path | None, typer.Option("--filename", "-f", help="Write to this new file instead of standard output.")
    ] = None,
    recipe: Annotated[
        Path | None, typer.Option("--from", metavar="RECIPE", help="Convert this axolotl or LLaMA-Factory recipe.")
    ] = None,
    gpus: Annotated[
        int | None,
        typer.Option(min=1, max=65_536, metavar="N", help="The number of GPUs that the recipe's batch was set for."),
    ] = None,
    skip_unsupported: Annotated[
        bool,
        typer.Option("--skip-unsupported", help="Leave out the recipe's settings that cannot be expressed, and go on."),
    ] = False,
) -> None:
    """Write a commented manifest to start from, or convert another tool's recipe."""
    if name is not None and not _NAME.fullmatch(name):
        raise typer.BadParameter("use lower-case letters, digits, '-' and '.'", param_hint="NAME")
    if recipe is None:
        if gpus or skip_unsupported:
            raise typer.BadParameter("--gpus and --skip-unsupported need --from")
        text = _from_template(name or _JOB, model, dataset, label, output_uri)
    elif model or dataset or label:
        raise typer.BadParameter("the recipe names the model and the data; leave out --model, --dataset and --label")
    else:
        text = _from_recipe(recipe, file, gpus, name, output_uri, skip_unsupported=skip_unsupported)
    if file is None:
        print(text, end="")
        return
    try:
        with file.open("x", encoding="utf-8") as stream:
            stream.write(text)
    except OSError as error:
        raise JobError(Reason.INVALID_SPEC, f"cannot create {file}: {error.strerror}") from error
    print_note(f"Wrote {file}")


def _from_template(name: str, model: str | None, dataset: str | None, label: str | None, output_uri: str | None) -> str:
    values = {"name": name, "dataset": dataset or _DATASET, "output": output_uri or f"pvc://models/{name}"}
    values |= {"model": model or _ENCODER, "label": label} if label else {"model": model or _CHAT_MODEL}
    template = Template(
        files("finetune_cli").joinpath("classifier_template.yaml" if label else "template.yaml").read_text()
    )
    # A JSON string is a YAML string too, whatever it holds.
    return template.substitute({key: json.dumps(value, ensure_ascii=False) for key, value in values.items()})


def _from_recipe(
    recipe: Path,
    file: Path | None,
    gpus: int | None,
    name: str | None,
    output_uri: str | None,
    *,
    skip_unsupported: bool,
) -> str:
    from finetune_cli.recipes.convert import convert
    from finetune_cli.recipes.sorting import Kind
    from finetune_cli.recipes.writing import manifest_text, one_line, report_lines

    converted = convert(recipe, file.parent if file else Path(), gpus)
    # Without a file, standard output is kept for the manifest.
    print(*report_lines(converted), sep="\n", file=sys.stdout if file else sys.stderr, flush=True)
    if (left := converted.of_kind(Kind.NOT_EXPRESSIBLE)) and not skip_unsupported:
        keys = ", ".join(dict.fromkeys(one_line(entry.key) for entry in left))
        advice = "Nothing was written. Change the recipe, or pass --skip-unsupported to go on without them"
        raise JobError(Reason.INVALID_SPEC, f"these settings cannot be expressed: {keys}. {advice}")
    own_name = re.sub(r"[^a-z0-9]+", "-", recipe.stem.lower())[:_LONGEST_NAME].strip("-")
    return manifest_text(converted, name or own_name or _JOB, output_uri)
