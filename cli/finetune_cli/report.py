"""`finetune report`: how a run went, or how several compare."""

from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_api.printable import printable, shortened
from finetune_cli.cluster.options import Connection, Selector, connected
from finetune_cli.options import Format, Mounts, OutputFormat
from finetune_cli.output import emit, print_fields, print_table
from finetune_cli.results import print_jobs

if TYPE_CHECKING:
    from finetune_trainer.monitoring.report.tables import Run, TableRow

_MAX_CELL_WIDTH = 60


@connected
def report(
    connection: Connection,
    outputs: Annotated[
        list[str] | None,
        typer.Argument(metavar="OUTPUT...", help="Job names, or outputs: paths, pvc://, s3:// or job://."),
    ] = None,
    selector: Selector = None,
    html: Annotated[Path | None, typer.Option(help="Also write an HTML report with charts to this file.")] = None,
    mount: Mounts = None,
    output: OutputFormat = Format.TEXT,
) -> None:
    """Show whether a run improved the model, or compare several runs. The settings that differ are listed first.

    If you may not create the pod that reads a job's files, the verdict comes from the job's status.
    """
    from finetune_client.reports import read_report

    if not (outputs or selector):
        raise typer.BadParameter("name a job or an output, or pass --selector")
    with connection.files(mount) as access:
        found = read_report(access, outputs or (), selector, html)
    if output != Format.TEXT:
        emit({"runs": found.summaries()}, output)
    elif found.runs:
        _print_runs(found.runs, html)
    else:
        print_jobs(found.jobs)


def _print_runs(runs: Sequence["Run"], html: Path | None) -> None:
    from finetune_trainer.monitoring.report import tables

    if len(runs) == 1:
        print(f"{printable(tables.headline(runs[0]))}\n")
        if rows := tables.before_and_after(runs[0]):
            _print_rows(tables.BEFORE_AND_AFTER, rows)
            print()
    _print_rows([run.record.name for run in runs], [*tables.differences(runs), *tables.results_of(runs)])
    if len(runs) > 1:
        print()
        print_fields({run.record.name: tables.headline(run) for run in runs})
    if caveat := tables.caveat(runs):
        print(f"\n{caveat}")
    curves = "the curves and " if any(run.record.total_steps for run in runs) else ""
    examples = "the answers" if any(run.record.answers or run.record.samples for run in runs) else "the worst examples"
    print(f"\nReport: {printable(html)}" if html else f"\nAdd --html FILE for {curves}{examples}.")


def _print_rows(header: Sequence[str], rows: Sequence["TableRow"]) -> None:
    lines = ([shortened(cell, _MAX_CELL_WIDTH) for cell in (row.label, *row.cells)] for row in rows)
    print_table([["", *header], *lines])
