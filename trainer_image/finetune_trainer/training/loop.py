"""The training loop that every rank runs: load, resume, then step, evaluate and save, and last export."""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Literal

from finetune_api.assignment import STOP_FILE, Assignment
from finetune_api.errors import JobError
from finetune_api.progress import RuntimeReport
from finetune_api.reasons import Reason
from finetune_api.spec.grading import GRADERS_FIELD
from finetune_trainer.base.mailbox import RankChannel
from finetune_trainer.base.mesh import Axis, new_host_axis
from finetune_trainer.base.signals import Interrupted
from finetune_trainer.monitoring.progress import ProgressState
from finetune_trainer.monitoring.utilization import peak_flops
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.checkpoints.checkpointer import Checkpointer
from finetune_trainer.output.checkpoints.state import TrainingState
from finetune_trainer.output.export.card import Usage
from finetune_trainer.output.export.completeness import export_folders, unfinished_folders
from finetune_trainer.output.files import Digest
from finetune_trainer.output.identity import cannot_export_again
from finetune_trainer.output.metrics import HeldOutMetrics, StepMetrics, held_out_at
from finetune_trainer.output.record import RunRecord, read_record
from finetune_trainer.preparation.records import open_prepared
from finetune_trainer.rollouts.comparison import SAMPLER_FIELD
from finetune_trainer.rollouts.source import Rollouts
from finetune_trainer.training.divergence import add_restart_advice
from finetune_trainer.training.engine import StepResult
from finetune_trainer.training.evaluation_job import evaluate_once
from finetune_trainer.training.exporting import Export
from finetune_trainer.training.generation import Generation
from finetune_trainer.training.grader_failure import add_grader_advice
from finetune_trainer.training.held_out import Evaluations
from finetune_trainer.training.recorder import RunRecorder, new_record
from finetune_trainer.training.scoring_passes import complete_pass
from finetune_trainer.training.trainer import Trainer

log = logging.getLogger(__name__)

_KEPT_OF_FINISHED_RUN = ("export", "export_checks", "final", "total_steps", "worst_examples", "answers")


def train(
    assignment: Assignment, attempt: OutputAttempt, channel: RankChannel, progress_state: ProgressState
) -> Literal["exported", "interrupted"]:
    with ExitStack() as processes:
        return _train(assignment, attempt, channel, progress_state, processes)


def _train(
    assignment: Assignment,
    attempt: OutputAttempt,
    channel: RankChannel,
    progress_state: ProgressState,
    processes: ExitStack,
) -> Literal["exported", "interrupted"]:
    began, prepared = time.time(), open_prepared(assignment)
    trainer, peers = Trainer(assignment, prepared), new_host_axis()
    try:
        generation = Generation(trainer, channel, peers, processes) if assignment.spec.generates else None
    except Interrupted:
        return "interrupted"
    runtime = generation.with_samplers(trainer.engine.runtime) if generation else trainer.engine.runtime
    evaluations = Evaluations(trainer, generation, attempt, channel, peers)
    loop = None
    if not assignment.spec.training.only_evaluates:
        loop = _Loop(assignment, trainer, evaluations, attempt, channel, peers, progress_state, began)
    prepared.base.ensure_unchanged()  # From here on, nothing depends on the base's files.
    if prepared.teacher:
        prepared.teacher.ensure_unchanged()
    for scoring in trainer.engine.objective.scoring_passes():
        if not complete_pass(scoring, trainer, attempt, channel, peers, progress_state):
            return "interrupted"
    try:
        if loop is None:
            evaluate_once(assignment, trainer, evaluations, runtime, attempt, peers, progress_state, began)
            return "exported"
        if _run_to_its_end(loop, runtime):
            processes.close()  # The export's check needs their memory.
            loop.export()
            return "exported"
    except Interrupted:
        log.info("generating or grading was interrupted, so the next attempt repeats it")
    except JobError as error:
        if error.reason != Reason.GRADER_FAILED:
            raise
        total_steps = loop.total_steps if loop else 0
        raise add_grader_advice(error, assignment.spec.output.uri, attempt.output, total_steps) from error
    if loop and loop.recorder:
        loop.recorder.record_duration()
    return "interrupted"


def _run_to_its_end(loop: "_Loop", runtime: RuntimeReport) -> bool:
    """Returns False if a signal interrupts the run."""
    loop.resume(runtime)
    try:
        loop.take_steps()
        loop.save()
    except JobError as error:
        if error.reason != Reason.NON_FINITE_LOSS:
            raise
        # Every rank raises this error at the same step, so together they can finish writing the last good checkpoint.
        loop.checkpoints.wait()
        raise add_restart_advice(error, loop.spec.output.uri, loop.attempt.output, loop.history) from error
    finally:
        loop.close_recorder()
    return loop.has_ended


class _Loop:
    def __init__(
        self,
        assignment: Assignment,
        trainer: Trainer,
        evaluations: Evaluations,
        attempt: OutputAttempt,
        channel: RankChannel,
        peers: Axis,
        progress_state: ProgressState,
        began: float,
    ) -> None:
        assert assignment.plan is not None
        self.began = began
        self.assignment = assignment
        self.spec = assignment.spec
        self.plan = assignment.plan
        self.attempt = attempt
        self.channel = channel
        self.progress_state = progress_state
        self.prepared = trainer.prepared
        self.trainer = trainer
        self.engine = self.trainer.engine
        self.total_steps = self.trainer.source.total_steps
        self.peers = peers
        self.exporting = Export(self.trainer, attempt, self.peers)
        self.exporting.rehearse()
        self.evaluations = evaluations
        self.peak_flops = peak_flops(self.plan, self.engine.device)
        state = TrainingState(self.engine.model, self.engine.optimizer)
        self.checkpoints = Checkpointer(
            attempt,
            self.spec.checkpoint,
            state,
            self.engine.scaler,
            progress_state.record_checkpoint,
            self.exporting.recipe,
        )
        self.history: list[StepMetrics] = []
        self.ended_by: str | None = None
        """The spec field that ended the run before its last step, if any."""
        self.recorder: RunRecorder | None = None
        """The recorder, which only rank 0 has."""
        self.finished_run: RunRecord | None = None
        """The run's record if it was already exported. The attempt then only rewrites missing or damaged folders."""

    @property
    def step(self) -> int:
        """The number of steps done."""
        return len(self.history)

    @property
    def has_ended(self) -> bool:
        return self.step == self.total_steps or self.ended_by is not None or self.finished_run is not None

    def resume(self, runtime: RuntimeReport) -> None:
        total, best_metric = self.total_steps, self.evaluations.best_metric
        scores_before = self.evaluations.answer_before_training()
        self.channel.begin("loading", 0)
        self.history = self.checkpoints.restore()
        previous = self.peers.compute_on_rank_zero(lambda: read_record(self.attempt.output))
        if previous and previous.export is not None:
            self.finished_run = previous
            if self.step != previous.last_step:
                raise cannot_export_again(self.attempt.output, previous, self.spec, previous.last_step)
        before = previous.held_out_before if self.history and previous else self.evaluations.evaluate(0)
        before = before.updated(scores_before)  # They differ only if the stored answers were lost.
        self.evaluations.restore(before, self.history)
        if self.history:
            self._conclude_resumed_step()
        runtime = runtime.model_copy(update={"serving_note": self.exporting.serving_note})
        self.progress_state.best_metric = best_metric
        self.progress_state.start(runtime, total, before, self.history)
        if self.peers.is_rank_zero:
            starts = previous.starts if previous else []
            record = new_record(self.assignment, self.prepared, self.plan, runtime, total, before, best_metric, starts)
            if self.finished_run:
                # Keep the earlier export's record, so that if this attempt is killed, the next one still knows which
                # files the trainer wrote.
                kept = {name: getattr(self.finished_run, name) for name in _KEPT_OF_FINISHED_RUN}
                record = record.model_copy(update=kept)
            if prompts := self.prepared.prompts_file:
                self.attempt.publish(self.attempt.output / prompts.name, prompts.read_bytes())
            self.recorder = RunRecorder(
                self.attempt, self.plan, record, self.history, self.began, self.assignment.submitter
            )
            self.progress_state.tracker_problems = self.recorder.tracker_problems

    def take_steps(self) -> None:
        """Train until the run ends, or until a signal interrupts it."""
        (interrupted,) = self.peers.any(self.channel.stop_requested())
        self.progress_state.start_clock()
        while not (self.has_ended or interrupted):
            step = self.step + 1
            self.channel.begin("stepping", step)
            started = time.perf_counter()
            with self._saving_if_abandoned():
                result = self.trainer.step(step)
            seconds = time.perf_counter() - started
            self.checkpoints.raise_if_failed()
            # Ranks see signals and clocks at different moments, so all act as soon as any one of them would.
            interrupted, saving, stopping = self.peers.any(
                self.channel.stop_requested(), self.checkpoints.is_due(step), self._is_told_to_stop()
            )
            # After a signal, an evaluation must not use up the grace period. The next attempt runs it on resuming.
            concluding = step == self.total_steps or not interrupted
            evaluating = concluding and (stopping or self.evaluations.is_due(step))
            with self._saving_if_abandoned(first=partial(self._record, step, result, seconds, HeldOutMetrics())):
                held_out = self.evaluations.evaluate(step) if evaluating else HeldOutMetrics()
            self._record(step, result, seconds, held_out)
            is_best = evaluating and self._decide_after_evaluation(stopping=stopping)
            if (saving or is_best) and not (self.has_ended or interrupted):
                self.channel.begin("saving", step)
                self.checkpoints.save_in_background(step, self._metrics_so_far())
            self.checkpoints.reserve_memory(self.total_steps)

    def save(self) -> None:
        self.channel.begin("saving", self.step)
        self.checkpoints.save_now(self.step, self._metrics_so_far())

    def close_recorder(self) -> None:
        if self.recorder:
            self.recorder.close()

    def export(self) -> None:
        send_heartbeat = partial(self.channel.begin, "exporting", self.step)
        send_heartbeat()
        chosen = self._load_selected_step()
        results = self.evaluations.conclude(chosen, held_out_at(self.history, chosen))
        send_heartbeat()
        progress = self.progress_state.finish(self.ended_by, chosen, results.held_out, results.score)
        finished = self.finished_run
        earlier_files = (finished.export or {}) if finished else {}
        names = self.peers.compute_on_rank_zero(lambda: self._folders_to_export(earlier_files, chosen))

        def card(usage: Usage) -> bytes:
            assert self.recorder is not None
            return self.recorder.card(usage, progress)

        published = self.exporting.run(names, chosen, card, earlier_files, send_heartbeat)
        if self.recorder:
            files, checks = published.files, published.checks
            if finished:
                files |= {path: digest for path, digest in earlier_files.items() if path.split("/")[0] not in names}
                checks = finished.export_checks | checks
            self.recorder.commit(files, checks, self.progress_state.progress, results)
        self.peers.barrier()

    @contextmanager
    def _saving_if_abandoned(self, first: Callable[[], None] = lambda: None) -> Iterator[None]:
        """Saves the steps so far if generating or grading fails or is interrupted.

        Every rank raises those errors together, and the weights are sound.
        """
        try:
            yield
        except (Interrupted, JobError) as error:
            if isinstance(error, Interrupted) or error.field in (GRADERS_FIELD, SAMPLER_FIELD):
                first()
                self.save()
            raise

    def _conclude_resumed_step(self) -> None:
        """Runs the evaluation and stopping decision that an interrupted attempt may have skipped."""
        final = self.finished_run.final if self.finished_run else None
        if final and final.progress:
            self.ended_by = final.progress.ended_by
        is_due = self.ended_by or self.spec.stop or self.evaluations.is_due(self.step)
        if is_due and not self.history[-1].was_evaluated:
            self.history[-1] = self.history[-1].with_held_out(self.evaluations.evaluate(self.step))
        self._decide_after_evaluation(stopping=self.spec.stop)

    def _decide_after_evaluation(self, *, stopping: bool) -> bool:
        """Decides whether the run ends at this step. Returns whether the step must be saved as the best so far."""
        if not self.has_ended and self.evaluations.is_out_of_patience():
            self.ended_by = "earlyStoppingPatience"
        if not self.has_ended and stopping:
            self.ended_by = "stop"
        best = self.evaluations.best_step if self.spec.output.select == "best" else None
        self.checkpoints.keep_as_best(best)
        return best == self.step

    def _is_told_to_stop(self) -> bool:
        file = Path(STOP_FILE)
        return self.spec.stop or (file.exists() and bool(file.read_text()))

    def _load_selected_step(self) -> int:
        if finished := self.finished_run:
            step = finished.exported_step
            if step != self.step and not self.checkpoints.load_step(step):
                raise cannot_export_again(self.attempt.output, finished, self.spec, step)
            return step
        candidates = self.evaluations.steps_best_first if self.spec.output.select == "best" else [self.step]
        chosen = next(step for step in candidates if step == self.step or self.checkpoints.load_step(step))
        if chosen != candidates[0] and self.peers.is_rank_zero:
            log.warning(
                "step %d was the best, but its checkpoint is lost, so step %d is exported", candidates[0], chosen
            )
        return chosen

    def _folders_to_export(self, earlier_files: dict[str, Digest], step: int) -> list[str]:
        if self.finished_run is None:
            return export_folders(self.spec)
        problems = unfinished_folders(self.attempt.output, earlier_files, self.spec)
        for name, problem in problems.items():
            log.warning("%s, so %s/ is exported from the checkpoint of step %d", problem, name, step)
        return list(problems)

    def _record(self, step: int, result: StepResult, seconds: float, held_out: HeldOutMetrics) -> None:
        metrics = StepMetrics(
            step=step,
            loss=result.loss,
            grad_norm=result.grad_norm,
            learning_rate=result.learning_rate,
            tokens=result.tokens,
            trained_tokens=result.trained_tokens,
            tokens_per_second=result.tokens / seconds,
            mfu=result.flops / seconds / self.peak_flops if self.peak_flops else None,
        )
        metrics = metrics.with_named(result.metrics).with_held_out(held_out)
        self.history.append(metrics)
        warnings, source = self.progress_state.record_step(metrics), self.trainer.source
        if self.recorder:
            self.recorder.add(metrics, source.samples if isinstance(source, Rollouts) else ())
            for warning in warnings:
                log.warning("%s", warning.message)

    def _metrics_so_far(self) -> bytes:
        return self.recorder.prepare_checkpoint() if self.recorder else b""
