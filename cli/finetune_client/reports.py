"""Reads the runs that a report is about, and writes its page."""

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NoReturn

from finetune_api.errors import ClusterError, JobError
from finetune_api.reasons import Reason
from finetune_client.addresses import job_address, output_address, selected_jobs
from finetune_client.files.access import FileAccess
from finetune_client.job import Job
from finetune_client.job_results import OutputNotFromJob
from finetune_trainer.base.storage.failures import named_storage_errors
from finetune_trainer.base.storage.locations import resolve_mounted
from finetune_trainer.monitoring.report.page import MAX_RUNS, render_report
from finetune_trainer.monitoring.report.tables import Run, summarize
from finetune_trainer.output.files import read_if_present
from finetune_trainer.output.foreign_files import is_report
from finetune_trainer.output.metrics import METRICS_NAME, parse_metrics
from finetune_trainer.output.record import read_record

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class Report:
    runs: Sequence[Run] = ()
    jobs: Sequence[Job] = ()
    """The jobs whose status stands in for their runs, if the caller may not read their files."""

    def summaries(self) -> list[dict[str, Any]]:
        return [*(summarize(run).to_wire() for run in self.runs), *(job.summary() for job in self.jobs)]


def read_report(access: FileAccess, names: Sequence[str], selector: str | None, html: Path | None) -> Report:
    """Reads the named jobs or outputs and the jobs with a label, and writes their page to `html` if that is given."""
    if len(names) > MAX_RUNS:
        raise JobError(Reason.INVALID_SPEC, f"at most {MAX_RUNS} runs can be named, not {len(names)}; use --selector")
    selected = selected_jobs(access.connect(), selector) if selector else []
    try:
        runs = {name: _read_run(name, access) or _refuse(name) for name in names} | _runs_of(selected, access)
    except ClusterError as error:
        # A status has no curves for a page, and only a job has a status.
        if error.status != 403 or html or (named := _named_jobs(names, access)) is None:
            raise
        logger.info("This report is from the status alone, since the files cannot be read: %s", error)
        return Report(jobs=list({job.name: job for job in (*named, *selected)}.values()))
    if not runs:
        raise JobError(Reason.INVALID_SPEC, f"no job with the label {selector} has begun to train")
    report = Report(_with_distinct_names(runs))
    if html:
        _write_page(report.runs, html)
    return report


def _runs_of(jobs: Sequence[Job], access: FileAccess) -> dict[str, Run]:
    runs = {}
    for job in jobs:
        try:
            run = _read_run(f"job://{job.name}", access)
        except OutputNotFromJob as error:
            logger.warning("%s. It is left out.", error.problem)
            continue
        if run:
            runs[job.name] = run
        else:
            logger.warning("the output of %s holds no run.json, so it is left out", job.name)
    return runs


def _named_jobs(names: Sequence[str], access: FileAccess) -> list[Job] | None:
    """Returns the jobs of these names, or None if one of them names a folder."""
    jobs = [job_address(name, access).rstrip("/").removeprefix("job://") for name in names]
    return None if any("/" in job for job in jobs) else [Job(access.connect().get_job(job)) for job in jobs]


def _write_page(runs: Sequence[Run], html: Path) -> None:
    if len(runs) > MAX_RUNS:
        order = "highest score" if any(_score(run) is not None for run in runs) else "lowest held-out loss"
        logger.warning("the page shows the %d runs with the %s, of %d", MAX_RUNS, order, len(runs))
    best = sorted(runs, key=_rank)[:MAX_RUNS]
    try:
        if html.is_file() and (content := html.read_bytes()) and not is_report(content):
            raise JobError(Reason.OUTPUT_CONFLICT, f"{html} is not a report; name another file", "--html")
        html.write_text(render_report([run for run in runs if run in best]), encoding="utf-8")
    except OSError as error:
        raise JobError(Reason.OUTPUT_NOT_WRITABLE, f"cannot write {html}: {error.strerror}") from error


def _score(run: Run) -> float | None:
    metric = run.record.best_metric
    return run.held_out_after.named.get(metric.name) if metric.higher_is_better else None


def _rank(run: Run) -> tuple[float, float]:
    score, loss = _score(run), run.held_out_after.loss
    return math.inf if score is None else -score, math.inf if loss is None else loss


def _read_run(name: str, access: FileAccess) -> Run | None:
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


def _with_distinct_names(runs: dict[str, Run]) -> list[Run]:
    if len({run.record.name for run in runs.values()}) == len(runs):
        return list(runs.values())
    return [replace(run, record=run.record.model_copy(update={"name": name})) for name, run in runs.items()]
