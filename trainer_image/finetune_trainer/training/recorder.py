"""What rank 0 records of a run: run.json, metrics.jsonl, the log, the trackers and the report."""

import logging
import time
from collections.abc import Sequence
from datetime import UTC, datetime

from finetune_api.assignment import Assignment
from finetune_api.metrics import ANSWER_PROBLEMS, REWARD, BestMetric, metric_format, metric_label
from finetune_api.plan import Plan
from finetune_api.progress import Progress, RuntimeReport, StepProgress, for_display
from finetune_api.verdict import ending_summary, is_worse, verdict
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.sources.model_identity import model_hash
from finetune_trainer.monitoring.report.page import render_report
from finetune_trainer.monitoring.report.tables import Run
from finetune_trainer.monitoring.trackers import Trackers
from finetune_trainer.monitoring.utilization import peak_memory
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.export.card import Usage, model_card
from finetune_trainer.output.files import Digest
from finetune_trainer.output.foreign_files import publish_report
from finetune_trainer.output.metrics import HeldOutMetrics, MetricsFile, StepMetrics
from finetune_trainer.output.record import (
    RECORD_NAME,
    AttemptStart,
    ExportCheckResult,
    RunRecord,
    image_id,
    library_versions,
    resolved_spec,
)
from finetune_trainer.output.samples import SampleLine, SamplesFile
from finetune_trainer.training.held_out import HeldOutResults

log = logging.getLogger(__name__)


def new_record(
    assignment: Assignment,
    prepared: Prepared,
    plan: Plan,
    runtime: RuntimeReport,
    total_steps: int,
    before: HeldOutMetrics,
    best_metric: BestMetric,
    earlier_starts: Sequence[AttemptStart],
) -> RunRecord:
    model_files = prepared.base_files
    return RunRecord(
        name=assignment.name,
        spec=resolved_spec(assignment.spec),
        parent=prepared.parent,
        base_uri=prepared.base_uri,
        adapter_hash=prepared.adapter.hash if prepared.adapter else None,
        model_commit=prepared.model_commit,
        model_hash=model_hash(model_files),
        model_files=model_files,
        data_hash=prepared.data_hash,
        inputs_hash=prepared.inputs_hash,
        code_hash=prepared.code_hash,
        chat_template=prepared.chat_template,
        other_models={field: model.identity for field, model in prepared.other_models.items()},
        graded_rows_hash=prepared.graded_rows_hash,
        token_rules=prepared.token_rules,
        facts=prepared.facts,
        versions=library_versions(),
        plan=plan.model_dump(mode="json", exclude={"pod"}, exclude_none=True),
        runtime=runtime,
        patches=runtime.patches,
        total_steps=total_steps,
        eval_loss_before=before.loss,
        eval_metrics_before=before.named,
        best_metric=best_metric,
        starts=list(earlier_starts),
    )


class RunRecorder:
    def __init__(
        self,
        attempt: OutputAttempt,
        plan: Plan,
        record: RunRecord,
        history: Sequence[StepMetrics],
        began: float,
        submitter: str | None,
    ) -> None:
        """`began` is the Unix time at which the attempt began to load."""
        start = AttemptStart(
            attempt=attempt.number,
            time=datetime.fromtimestamp(began, UTC).replace(microsecond=0),
            from_step=len(history),
            hardware=f"{plan.ranks} x {plan.gpu or 'CPU'}",
            submitter=submitter,
        )
        self._attempt = attempt
        self._began = began
        self._record = record.with_start(start).model_copy(update={"image_id": image_id()})
        self._history = list(history)
        attempt.publish(attempt.output / RECORD_NAME, self._record.to_bytes())
        self._metrics = MetricsFile(attempt, history)
        self._samples = SamplesFile(attempt, len(history)) if record.runtime.sampler else None
        self._trackers = Trackers(attempt, self._record)
        self.tracker_problems = self._trackers.problems
        if record.total_steps:
            log.info("training %d steps on %s", record.total_steps, start.hardware)
        before = record.held_out_before.by_name()
        if before and not history:
            for figure in _figures(before, " before training" if record.total_steps else ""):
                log.info("%s", figure)
            self._trackers.log(0, before)

    def add(self, metrics: StepMetrics, samples: Sequence[SampleLine] = ()) -> None:
        self._history.append(metrics)
        if self._samples:
            self._samples.add(samples)
        self._metrics.add(metrics)
        values = for_display(metrics.to_wire())
        log.info("%s", _step_line(metrics, self._record.total_steps), extra=values)
        del values["step"]
        self._trackers.log(metrics.step, values)

    def prepare_checkpoint(self) -> bytes:
        """Stores the samples so far, and returns the metrics so far, of which each checkpoint holds a copy."""
        if self._samples:
            self._samples.upload()
        return bytes(self._metrics.content)

    def card(self, usage: Usage, progress: StepProgress) -> bytes:
        return model_card(self._record, self._history, usage, progress)

    def close(self) -> None:
        samples = self._samples.close(len(self._history)) if self._samples else []
        self._record = self._record.model_copy(update={"peak_memory_bytes": peak_memory(), "samples": samples})
        self._metrics.close()
        self._trackers.close()

    def record_duration(self) -> None:
        """Records the duration of an attempt that ends before the run does. It is called in place of `commit`."""
        self._attempt.publish(self._attempt.output / RECORD_NAME, self._with_duration().to_bytes())

    def commit(
        self,
        export: dict[str, Digest],
        checks: dict[str, ExportCheckResult],
        final: Progress,
        held_out: HeldOutResults,
    ) -> None:
        """Finishes the run by writing the report, and then run.json with the list of exported files."""
        results = {"export": export, "export_checks": checks, "final": final, "image_id": image_id()}
        record = self._with_duration().model_copy(
            update=results | {"worst_examples": held_out.worst, "answers": held_out.answers}
        )
        output = self._attempt.output
        publish_report(self._attempt, render_report([Run(record, self._history)]).encode())
        self._attempt.publish(output / RECORD_NAME, record.to_bytes())
        if export:
            log.info("exported the model to %s", output / "model")
        if record.runtime.serving_note:
            log.warning("%s", record.runtime.serving_note)
        assert final.progress is not None
        if sentence := ending_summary(final.progress):
            log.info("%s", sentence)
        if sentence := verdict(final.progress, record.facts):
            log.log(logging.WARNING if is_worse(final.progress) else logging.INFO, "%s", sentence)

    def _with_duration(self) -> RunRecord:
        *earlier, start = self._record.starts
        ended = start.model_copy(update={"seconds": round(time.time() - self._began, 1)})
        return self._record.model_copy(update={"starts": [*earlier, ended]})


def _step_line(metrics: StepMetrics, total_steps: int) -> str:
    parts = [
        f"step {metrics.step}/{total_steps}",
        *_figures({name: value for name, value in metrics.named.items() if name == REWARD}),
        f"loss {metrics.loss:.4f}",
        f"{metrics.tokens_per_second:,.0f} tokens/s",
    ]
    if metrics.mfu is not None:
        parts.append(f"MFU {metrics.mfu:.0%}")
    held_out_loss = {} if metrics.eval_loss is None else {"evalLoss": metrics.eval_loss}
    others = {name: value for name, value in metrics.named.items() if name != REWARD}
    return ", ".join([*parts, *_figures(held_out_loss | others)])


def _figures(metrics: dict[str, float], when: str = "") -> list[str]:
    return [
        f"{metric_label(name)}{when} {value:{metric_format(name)}}"
        for name, value in for_display(metrics).items()
        if value or name not in ANSWER_PROBLEMS
    ]
