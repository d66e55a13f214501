"""`finetune report`: how a run went, or how several compare."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from finetune_api.errors import JobError
from finetune_api.printable import printable
from finetune_api.reasons import Reason
from finetune_cli.options import Format, Mounts, OutputFormat, parse_mounts
from finetune_cli.output import emit, print_table

if TYPE_CHECKING:
    from finetune_trainer.monitoring.report.tables import Run

_WIDEST_CELL = 60


def report(
    outputs: Annotated[list[str], typer.Argument(help="Output folders: paths, s3:// or pvc:// with --mount.")],
    html: Annotated[Path | None, typer.Option(help="Also write a page with the curves to this file.")] = None,
    mount: Mounts = None,
    output: OutputFormat = Format.TEXT,
) -> None:
    """Show a run's results, or compare runs. Settings in which they differ are listed."""
    from finetune_trainer.monitoring.report import tables
    from finetune_trainer.monitoring.report.page import MAX_RUNS, render_report

    if len(outputs) > MAX_RUNS:
        raise JobError(Reason.INVALID_SPEC, f"at most {MAX_RUNS} runs can be compared, not {len(outputs)}")
    runs = [_read_run(uri, parse_mounts(mount)) for uri in outputs]
    if len({run.record.name for run in runs}) < len(runs):
        runs = [_renamed(run, uri) for run, uri in zip(runs, outputs, strict=True)]
    if html:
        try:
            html.write_text(render_report(runs), encoding="utf-8")
        except OSError as error:
            raise JobError(Reason.OUTPUT_NOT_WRITABLE, f"cannot write {html}: {error.strerror}") from error
    if output != Format.TEXT:
        emit({"runs": [tables.summarize(run).to_wire() for run in runs]}, output)
        return
    differences = [row for row in tables.side_by_side(runs, tables.settings) if row.differs]
    rows = [[row.label, *row.cells] for row in (*tables.side_by_side(runs, tables.results), *differences)]
    header = ["", *(run.record.name for run in runs)]
    print_table([header, *([cell[:_WIDEST_CELL] for cell in row] for row in rows)])
    if caveat := tables.caveat(runs):
        print(f"\n{caveat}")
    print(f"\nCurves: {printable(html)}" if html else "\nAdd --html FILE for the curves.")


def _read_run(uri: str, claims: dict[str, str]) -> "Run":
    from finetune_trainer.base.storage.failures import named_storage_errors
    from finetune_trainer.base.storage.locations import resolve_mounted
    from finetune_trainer.monitoring.report.tables import Run
    from finetune_trainer.output.files import read_if_present
    from finetune_trainer.output.metrics import METRICS_NAME, parse_metrics
    from finetune_trainer.output.record import read_record

    try:
        with named_storage_errors(uri):
            folder = resolve_mounted(uri, claims, {})
            record = read_record(folder)
            history = parse_metrics(read_if_present(folder / METRICS_NAME) or b"")
    except ValueError as error:
        raise JobError(Reason.INVALID_SPEC, f"{uri} cannot be read as a run: {error}") from error
    if record is None:
        raise JobError(Reason.INVALID_SPEC, f"{uri} holds no run.json; name the folder that a job gave as output.uri")
    return Run(record, history)


def _renamed(run: "Run", name: str) -> "Run":
    return type(run)(run.record.model_copy(update={"name": name}), run.history)
