"""`finetune report`: how a run went, or how several compare."""

import math
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NoReturn

import typer

from finetune_api.errors import JobError
from finetune_api.printable import printable, shortened
from finetune_api.reasons import Reason
from finetune_cli.cluster.addresses import output_address, selected_jobs
from finetune_cli.cluster.options import Connection, Selector, connected
from finetune_cli.options import Format, Mounts, OutputFormat
from finetune_cli.output import emit, print_fields, print_table, print_warning

if TYPE_CHECKING:
    from finetune_client.files.access import FileAccess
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
    """Show whether a run improved the model, or compare several runs. The settings that differ are listed first."""
    from finetune_client.job_results import OutputNotFromJob
    from finetune_trainer.monitoring.report.page import MAX_RUNS

    named = list(outputs or ())
    if not (named or selector):
        raise typer.BadParameter("name a job or an output, or pass --selector")
    if len(named) > MAX_RUNS:
        raise JobError(Reason.INVALID_SPEC, f"at most {MAX_RUNS} runs can be named, not {len(named)}; use --selector")
    with connection.files(mount) as access:
        runs = {name: _read_run(name, access) or _refuse(name) for name in named}
        for job in selected_jobs(connection.open(), selector) if selector else ():
            try:
                run = _read_run(f"job://{job.name}", access)
            except OutputNotFromJob as error:
                print_warning(f"{error.problem}. It is left out.")
                continue
            if run:
                runs[job.name] = run
            else:
                print_warning(f"the output of {job.name} holds no run.json, so it is left out")
    if not runs:
        raise JobError(Reason.INVALID_SPEC, f"no job with the label {selector} has begun to train")
    _show(_with_distinct_names(runs), html, output)


def _show(runs: list["Run"], html: Path | None, output: Format) -> None:
    from finetune_trainer.monitoring.report import tables
    from finetune_trainer.monitoring.report.page import MAX_RUNS, render_report
    from finetune_trainer.output.foreign_files import is_report

    if html and len(runs) > MAX_RUNS:
        order = "highest score" if any(_score(run) is not None for run in runs) else "lowest held-out loss"
        print_warning(f"the page shows the {MAX_RUNS} runs with the {order}, of {len(runs)}")
    if html:
        best = sorted(runs, key=_rank)[:MAX_RUNS]
        try:
            if html.is_file() and (content := html.read_bytes()) and not is_report(content):
                raise JobError(Reason.OUTPUT_CONFLICT, f"{html} is not a report; name another file", "--html")
            html.write_text(render_report([run for run in runs if run in best]), encoding="utf-8")
        except OSError as error:
            raise JobError(Reason.OUTPUT_NOT_WRITABLE, f"cannot write {html}: {error.strerror}") from error
    if output != Format.TEXT:
        emit({"runs": [tables.summarize(run).to_wire() for run in runs]}, output)
        return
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


def _score(run: "Run") -> float | None:
    metric = run.record.best_metric
    return run.held_out_after.named.get(metric.name) if metric.higher_is_better else None


def _rank(run: "Run") -> tuple[float, float]:
    score, loss = _score(run), run.held_out_after.loss
    return math.inf if score is None else -score, math.inf if loss is None else loss


def _print_rows(header: Sequence[str], rows: Sequence["TableRow"]) -> None:
    lines = ([shortened(cell, _MAX_CELL_WIDTH) for cell in (row.label, *row.cells)] for row in rows)
    print_table([["", *header], *lines])


def _read_run(name: str, access: "FileAccess") -> "Run | None":
    from finetune_trainer.base.storage.failures import named_storage_errors
    from finetune_trainer.base.storage.locations import resolve_mounted
    from finetune_trainer.monitoring.report.tables import Run
    from finetune_trainer.output.files import read_if_present
    from finetune_trainer.output.metrics import METRICS_NAME, parse_metrics
    from finetune_trainer.output.record import read_record

    uri = output_address(name, access)
    try:
        with named_storage_errors(name):
            folder = access.reading(lambda claims: resolve_mounted(uri, claims, {}))
            record = read_record(folder)
            history = parse_metrics(read_if_present(folder / METRICS_NAME) or b"")
    except ValueError as error:
        raise JobError(Reason.INVALID_SPEC, f"{name} cannot be read as a run: {error}") from error
    return Run(record, history) if record else None


def _refuse(name: str) -> NoReturn:
    message = f"{name} holds no run.json; name a job that has begun to train, or the folder that it gave as output.uri"
    raise JobError(Reason.INVALID_SPEC, message)


def _with_distinct_names(runs: dict[str, "Run"]) -> list["Run"]:
    if len({run.record.name for run in runs.values()}) == len(runs):
        return list(runs.values())
    return [replace(run, record=run.record.model_copy(update={"name": name})) for name, run in runs.items()]
