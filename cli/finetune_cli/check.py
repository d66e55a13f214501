"""`finetune check`: what a job would train on."""

import textwrap
from dataclasses import asdict
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_api.printable import printable
from finetune_cli.cluster.addresses import with_parent_resolved
from finetune_cli.cluster.options import Connection, connected
from finetune_cli.options import Format, ManifestFile, Mounts, OutputFormat, Settings, read_manifest
from finetune_cli.output import emit, print_fields, print_table, print_trainer_notes

if TYPE_CHECKING:
    from finetune_trainer.checks.data import DataReport, Stretch

Samples = Annotated[
    int, typer.Option(min=0, help="How many examples to show from each source. 0 also hides those shown for warnings.")
]

_OPEN, _CLOSE = "\u27e6", "\u27e7"
_SHOWN_CHARACTERS = 600


@connected
def check(
    connection: Connection,
    file: ManifestFile,
    mount: Mounts = None,
    output: OutputFormat = Format.TEXT,
    samples: Samples = 3,
    settings: Settings = None,
) -> None:
    """Tokenize the dataset, and show its statistics and which tokens are trained. No weights are loaded."""

    from pydantic.alias_generators import to_camel

    from finetune_api.assignment import Assignment
    from finetune_trainer.checks.data import check_data

    manifest = read_manifest(file, settings)
    print_trainer_notes()
    with connection.files(mount, manifest.namespace) as access:
        spec = with_parent_resolved(manifest.spec, access)
        report = access.reading(
            lambda claims: check_data(Assignment(name=manifest.name, spec=spec, claims=claims), samples)
        )
    if output == Format.TEXT:
        _print(report)
        return
    details = {
        "warnings": report.warnings,
        "lengths": report.lengths,
        "dataHash": report.data_hash,
        "samples": _as_data(report.samples),
        "sources": [{to_camel(name): value for name, value in asdict(source).items()} for source in report.sources],
        "warningSamples": {warning: _as_data(sample) for warning, sample in report.warning_samples.items()},
    }
    emit(report.facts.to_wire() | details, output)


def _as_data(sequences: "list[list[Stretch]]") -> list[list[dict[str, object]]]:
    return [[asdict(stretch) for stretch in sequence] for sequence in sequences]


def _print(report: "DataReport") -> None:
    facts = report.facts
    held_out = f", and {facts.eval_examples:,} held out" if facts.eval_examples else ""
    images = {"Images": f"{facts.images.count:,}, as {facts.images.tokens:,} tokens"} if facts.images else {}
    print_fields(
        {
            "Format": facts.format,
            "Rows": f"{facts.rows:,} read, {facts.dropped:,} dropped",
            "Examples": f"{facts.examples:,} ({facts.truncated:,} truncated){held_out}",
            "Tokens": f"{facts.tokens:,}, of which {facts.trained_tokens:,} trained "
            f"({facts.trained_tokens / facts.tokens:.1%})",
            **images,
            "Lengths": ", ".join(f"{name} {length:,}" for name, length in report.lengths.items()),
        }
    )
    if len(report.sources) > 1 or report.sources[0].repeat != 1:
        _print_sources(report)
    names = [f" ({name})" for name in report.sequence_names] or [""]
    for index, sample in enumerate(report.samples):
        number, position = divmod(index, len(names))
        print(f"\nExample {number + 1}{names[position]}, with trained text in {_OPEN} {_CLOSE}:")
        typer.echo("".join(map(_highlighted, sample)).rstrip("\n"))
    if report.warnings:
        print()
    for warning in report.warnings:
        print(f"warning: {printable(warning)}")
        for sequence in report.warning_samples.get(warning, ()):
            typer.echo(textwrap.indent("".join(map(_highlighted, sequence)).rstrip("\n"), "  | ", lambda _: True))


def _print_sources(report: "DataReport") -> None:
    rows: list[list[object]] = [
        ["SOURCE", "FORMAT", "ROWS", "DROPPED", "HELD OUT", "REPEAT", "EXAMPLES", "TRAINED TOKENS"]
    ]
    for source in report.sources:
        counts = (f"{count:,}" for count in (source.rows, source.dropped, source.eval_examples))
        trained = f"{source.trained_tokens:,} ({source.trained_tokens / report.facts.trained_tokens:.1%})"
        rows.append([source.uri, source.format, *counts, f"{source.repeat:g}", f"{source.examples:,}", trained])
    print()
    print_table(rows)


def _highlighted(stretch: "Stretch") -> str:
    text, half = printable(stretch.text), _SHOWN_CHARACTERS // 2
    if len(text) > _SHOWN_CHARACTERS + 100:
        text = f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
    return typer.style(f"{_OPEN}{text}{_CLOSE}", fg="green") if stretch.trained else text
