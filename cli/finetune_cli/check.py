"""`finetune check`: what a job would train on."""

import textwrap
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_api.printable import printable
from finetune_cli.cluster.options import Connection, connected
from finetune_cli.options import Format, ManifestFile, Mounts, OutputFormat, Settings, read_manifest
from finetune_cli.output import emit, print_fields, print_table, print_trainer_notes

if TYPE_CHECKING:
    from finetune_api.facts import DataFacts
    from finetune_trainer.checks.data import DataReport, GradedSample, LabelReport, Stretch

Samples = Annotated[
    int, typer.Option(min=0, help="How many examples to show from each source. 0 also hides those shown for warnings.")
]

_OPEN, _CLOSE = "\u27e6", "\u27e7"
_SHOWN_CHARACTERS = 600
_SHOWN_LABELS = 100


@connected
def check(
    connection: Connection,
    file: ManifestFile,
    mount: Mounts = None,
    output: OutputFormat = Format.TEXT,
    samples: Samples = 3,
    settings: Settings = None,
) -> None:
    """Tokenize the dataset, and show its statistics and which tokens are trained. No weights are loaded.

    The job's graders are tried on held-out rows, so their code runs on this machine.
    """

    from finetune_client.checking import as_data, check_manifest

    manifest = read_manifest(file, settings)
    print_trainer_notes()
    with connection.files(mount, manifest.namespace) as access:
        report, spec = check_manifest(manifest, access, samples)
    if output == Format.TEXT:
        _print(report, only_evaluates=spec.training.only_evaluates)
    else:
        emit(as_data(report), output)


def _counts(facts: "DataFacts", *, only_evaluates: bool) -> dict[str, str]:
    counts = {"Format": facts.format, "Rows": f"{facts.rows:,} read, {facts.dropped:,} dropped"}
    if only_evaluates:
        counts["Examples"] = f"{facts.eval_examples:,} evaluated, and none trained"
    else:
        held_out = f", and {facts.eval_examples:,} held out" if facts.eval_examples else ""
        counts["Examples"] = f"{facts.examples:,} ({facts.truncated:,} truncated){held_out}"
        trained = f"{facts.trained_tokens:,} trained ({facts.trained_tokens / facts.tokens:.1%})"
        counts["Tokens"] = f"{facts.tokens:,}" + (f", of which {trained}" if facts.trained_tokens else " in prompts")
        if facts.images:
            counts["Images"] = f"{facts.images.count:,}, as {facts.images.tokens:,} tokens"
    if facts.graded_rows:
        rows = "1 held-out row" if facts.graded_rows == 1 else f"{facts.graded_rows:,} held-out rows"
        counts["Graded"] = f"{rows}, with prompts of up to {facts.longest_prompt:,} tokens"
    return counts


def _print(report: "DataReport", *, only_evaluates: bool) -> None:
    lengths = ", ".join(f"{name} {length:,}" for name, length in report.lengths.items())
    fields = _counts(report.facts, only_evaluates=only_evaluates) | {"Lengths": lengths, "Steps": f"{report.steps:,}"}
    if report.scores_sequences and not only_evaluates:
        fields["Tokens"] = f"{report.facts.tokens:,}"
    print_fields(fields)
    if report.labels:
        _print_labels(report.labels)
    if len(report.sources) > 1 or report.sources[0].repeat != 1:
        _print_sources(report, only_evaluates=only_evaluates)
    marked = "the text that the loss covers" if only_evaluates else "trained text"
    names = [f" ({name})" for name in report.sequence_names] or [""]
    for index, sample in enumerate(report.samples):
        number, position = divmod(index, len(names))
        legend = f", with {marked} in {_OPEN} {_CLOSE}" if any(stretch.trained for stretch in sample) else ", a prompt"
        if report.labels:
            legend = f", labelled {printable(', '.join(report.labels.of_samples[number])) or 'with nothing'}"
        elif report.scores_sequences:
            legend = ", which is scored as a whole"
        print(f"\nExample {number + 1}{names[position]}{legend}:")
        typer.echo("".join(map(_highlighted, sample)).rstrip("\n"))
    if report.graded_sample:
        _print_graded(report.graded_sample)
    if report.warnings:
        print()
    for warning in report.warnings:
        print(f"warning: {printable(warning)}")
        for sequence in report.warning_samples.get(warning, ()):
            typer.echo(textwrap.indent("".join(map(_highlighted, sequence)).rstrip("\n"), "  | ", lambda _: True))


def _print_labels(labels: "LabelReport") -> None:
    outputs = sum(label.has_output for label in labels.counts)
    print(f"\n{outputs:,} labels, of which a row has {'any number' if labels.multi_label else 'one'}:")
    rows: list[list[object]] = [["ID", "LABEL", "EXAMPLES", "HELD OUT"]]
    for number, label in enumerate(labels.counts[:_SHOWN_LABELS]):
        rows.append([number if label.has_output else "-", label.name, f"{label.examples:,}", f"{label.held_out:,}"])
    print_table(rows)
    if len(labels.counts) > _SHOWN_LABELS:
        print(f"-o json lists the other {len(labels.counts) - _SHOWN_LABELS:,}.")


def _print_graded(sample: "GradedSample") -> None:
    print(f"\nThe model will answer this prompt ({printable(sample.place)}):")
    print(_abridged(sample.prompt).rstrip("\n"))
    print("\nThe expected answer:")
    print("(none)" if sample.expected is None else _abridged(sample.expected))


def _print_sources(report: "DataReport", *, only_evaluates: bool) -> None:
    training = [] if only_evaluates else ["REPEAT", "EXAMPLES", "TRAINED TOKENS"]
    rows: list[list[object]] = [["SOURCE", "FORMAT", "ROWS", "DROPPED", "HELD OUT", *training]]
    for source in report.sources:
        counts = (f"{count:,}" for count in (source.rows, source.dropped, source.eval_examples))
        rows.append([source.uri, source.format, *counts])
        if training:
            trained = f"{source.trained_tokens:,} ({source.trained_tokens / report.facts.trained_tokens:.1%})"
            rows[-1] += [f"{source.repeat:g}", f"{source.examples:,}", trained]
    print()
    print_table(rows)


def _abridged(text: str) -> str:
    text, half = printable(text), _SHOWN_CHARACTERS // 2
    if len(text) > _SHOWN_CHARACTERS + 100:
        return f"{text[:half]} [... {len(text) - 2 * half:,} characters ...] {text[-half:]}"
    return text


def _highlighted(stretch: "Stretch") -> str:
    text = _abridged(stretch.text)
    return typer.style(f"{_OPEN}{text}{_CLOSE}", fg="green") if stretch.trained else text
