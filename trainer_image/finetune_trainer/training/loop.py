"""The training loop that every rank runs: load, resume, then step, evaluate and save, and last export."""

import math
import time
from functools import partial
from typing import Literal

from finetune_api.assignment import Assignment
from finetune_api.errors import JobError
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_trainer.base.mailbox import RankChannel
from finetune_trainer.base.peers import Peers
from finetune_trainer.data.prepared import open_prepared
from finetune_trainer.monitoring.progress import ProgressState
from finetune_trainer.monitoring.utilization import peak_flops
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.checkpoints.checkpointer import Checkpointer
from finetune_trainer.output.checkpoints.state import TrainingState
from finetune_trainer.output.export.exporter import export
from finetune_trainer.output.metrics import HeldOutMetrics, StepMetrics
from finetune_trainer.output.record import read_record
from finetune_trainer.training.engine import Engine, StepResult
from finetune_trainer.training.recorder import RunRecorder, new_record

_DEFAULT_EVALUATIONS = 4


def train(
    assignment: Assignment, attempt: OutputAttempt, channel: RankChannel, progress_state: ProgressState
) -> Literal["exported", "interrupted"]:
    assert assignment.plan is not None
    loop = _Loop(assignment, assignment.plan, attempt, channel, progress_state)
    step = loop.resume()
    try:
        step = loop.take_steps(step)
        loop.save(step)
    except JobError as error:
        # Every rank raises this error at the same step, so together they can finish writing the last good checkpoint.
        if error.reason == Reason.NON_FINITE_LOSS:
            loop.checkpoints.wait()
        raise
    finally:
        loop.close_recorder()
    if step < loop.engine.total_steps:
        return "interrupted"
    loop.export()
    return "exported"


class _Loop:
    def __init__(
        self,
        assignment: Assignment,
        plan: Plan,
        attempt: OutputAttempt,
        channel: RankChannel,
        progress_state: ProgressState,
    ) -> None:
        self.assignment = assignment
        self.plan = plan
        self.attempt = attempt
        self.channel = channel
        self.progress_state = progress_state
        self.prepared = open_prepared(assignment)
        self.engine = Engine(assignment, self.prepared)
        self.peers = Peers()
        self.peak_flops = peak_flops(plan, self.engine.device)
        state = TrainingState(self.engine.model, self.engine.optimizer)
        self.checkpoints = Checkpointer(
            attempt, assignment.spec.checkpoint, state, self.engine.scaler, progress_state.record_checkpoint
        )
        self.recorder: RunRecorder | None = None
        """On rank 0 only."""

    def resume(self) -> int:
        """Returns the number of steps already done."""
        engine = self.engine
        history = self.checkpoints.restore()
        previous_record = self.peers.compute_on_rank_zero(lambda: read_record(self.attempt.output))
        if history and previous_record is not None:
            held_out_before = previous_record.held_out_before
        else:
            # This takes a whole pass over the held-out examples.
            held_out_before = self._evaluate(0)
        self.progress_state.start(engine.runtime, engine.total_steps, held_out_before, history)
        if self.peers.is_rank_zero:
            starts = previous_record.starts if previous_record else []
            record = new_record(
                self.assignment, self.prepared, self.plan, engine.runtime, engine.total_steps, held_out_before, starts
            )
            self.recorder = RunRecorder(self.attempt, self.plan, record, history)
        return len(history)

    def take_steps(self, step: int) -> int:
        """Train up to the last step, or until a stop is requested. Returns the step reached."""
        total = self.engine.total_steps
        eval_every = self.assignment.spec.monitoring.eval_every_steps or math.ceil(total / _DEFAULT_EVALUATIONS)
        (stopping,) = self.peers.any(self.channel.stop_requested())
        self.progress_state.start_clock()
        while step < total and not stopping:
            step += 1
            self.channel.begin("stepping", step)
            started = time.perf_counter()
            result = self.engine.step(step)
            seconds = time.perf_counter() - started
            self.checkpoints.raise_if_failed()
            # Ranks see signals and clocks at different moments, so all act as soon as any one of them would.
            stopping, saving = self.peers.any(self.channel.stop_requested(), self.checkpoints.is_due(step))
            # A stop has only the grace period, which a long evaluation must not use up.
            evaluating = step == total or (step % eval_every == 0 and not stopping)
            held_out = self._evaluate(step) if evaluating else HeldOutMetrics()
            self._record(step, result, seconds, held_out)
            if saving and step < total and not stopping:
                self.channel.begin("saving", step)
                self.checkpoints.save_in_background(step, self._metrics_so_far())
            self.checkpoints.reserve_memory(total)
        return step

    def save(self, step: int) -> None:
        self.channel.begin("saving", step)
        self.checkpoints.save_now(step, self._metrics_so_far())

    def close_recorder(self) -> None:
        if self.recorder:
            self.recorder.close()

    def export(self) -> None:
        send_heartbeat = partial(self.channel.begin, "exporting", self.engine.total_steps)
        send_heartbeat()
        writer = None
        if self.recorder:
            writer = (self.attempt, partial(self.recorder.card, self.prepared.vocabulary_size))
        files = export(
            self.engine.model,
            self.assignment.spec,
            self.prepared,
            self.plan.precision if self.engine.device.type != "cpu" else "fp32",
            writer=writer,
            on_progress=send_heartbeat,
        )
        if self.recorder:
            self.recorder.commit(files, self.progress_state.progress)
        self.peers.barrier()

    def _evaluate(self, step: int) -> HeldOutMetrics:
        if self.prepared.eval is None:
            return HeldOutMetrics()
        self.channel.begin("evaluating", step)
        return HeldOutMetrics.of(*self.engine.evaluate(step))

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
            eval_loss=held_out.loss,
        ).with_named(result.metrics | held_out.named)
        self.progress_state.record_step(metrics)
        if self.recorder:
            self.recorder.add(metrics)

    def _metrics_so_far(self) -> bytes:
        return self.recorder.metrics_so_far() if self.recorder else b""
