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
from finetune_trainer.output.attempts import Attempt
from finetune_trainer.output.checkpoints.checkpointer import Checkpointer
from finetune_trainer.output.checkpoints.state import TrainingState
from finetune_trainer.output.export.exporter import export
from finetune_trainer.output.metrics import StepMetrics
from finetune_trainer.output.record import read_record
from finetune_trainer.training.engine import Engine, StepResult
from finetune_trainer.training.journal import Journal, new_record

_DEFAULT_EVALUATIONS = 4


def train(
    assignment: Assignment, attempt: Attempt, channel: RankChannel, board: ProgressState
) -> Literal["exported", "interrupted"]:
    assert assignment.plan is not None
    loop = _Loop(assignment, assignment.plan, attempt, channel, board)
    step = loop.resume()
    try:
        step = loop.take_steps(step)
        loop.save(step)
    except JobError as error:
        if error.reason == Reason.NON_FINITE_LOSS:  # All ranks see it, so the last good checkpoint can be finished.
            loop.checkpoints.wait()
        raise
    finally:
        loop.close_journal()
    if step < loop.engine.total_steps:
        return "interrupted"
    loop.export()
    return "exported"


class _Loop:
    def __init__(
        self, assignment: Assignment, plan: Plan, attempt: Attempt, channel: RankChannel, board: ProgressState
    ) -> None:
        self.assignment, self.plan, self.attempt = assignment, plan, attempt
        self.channel, self.board = channel, board
        self.prepared = open_prepared(assignment)
        self.engine = Engine(assignment, self.prepared)
        self.peers = Peers()
        self.peak_flops = peak_flops(plan, self.engine.device)
        state = TrainingState(self.engine.model, self.engine.optimizer)
        self.checkpoints = Checkpointer(
            attempt, assignment.spec.checkpoint, state, self.engine.scaler, board.show_checkpoint
        )
        self.journal: Journal | None = None
        """On rank 0 only."""

    def resume(self) -> int:
        """Returns the number of steps already done."""
        engine = self.engine
        history = self.checkpoints.restore()
        earlier = self.peers.from_first(lambda: read_record(self.attempt.output))
        loss_before = earlier.eval_loss_before if history and earlier else self._evaluate(0)
        self.board.eval_loss = loss_before
        self.board.start(engine.runtime, engine.total_steps, history)
        if self.peers.is_first:
            starts = earlier.starts if earlier else []
            record = new_record(
                self.assignment, self.prepared, self.plan, engine.runtime, engine.total_steps, loss_before, starts
            )
            self.journal = Journal(self.attempt, self.plan, record, history)
        return len(history)

    def take_steps(self, step: int) -> int:
        """Up to the last step or a request to stop. Returns the step reached."""
        total = self.engine.total_steps
        eval_every = self.assignment.spec.monitoring.eval_every_steps or math.ceil(total / _DEFAULT_EVALUATIONS)
        (stopping,) = self.peers.any(self.channel.stop_requested())
        self.board.start_clock()
        while step < total and not stopping:
            step += 1
            self.channel.begin("stepping", step)
            started = time.perf_counter()
            result = self.engine.step(step)
            seconds = time.perf_counter() - started
            self.checkpoints.raise_if_failed()
            # Ranks see signals and clocks at different moments, so they vote.
            stopping, saving = self.peers.any(self.channel.stop_requested(), self.checkpoints.is_due(step))
            # A stop has only the grace period, which a long evaluation must not use up.
            evaluating = step == total or (step % eval_every == 0 and not stopping)
            self._record(step, result, seconds, self._evaluate(step) if evaluating else None)
            if saving and step < total and not stopping:
                self.channel.begin("saving", step)
                self.checkpoints.save_in_background(step, self._metrics_so_far())
            self.checkpoints.reserve_memory(total)
        return step

    def save(self, step: int) -> None:
        self.channel.begin("saving", step)
        self.checkpoints.save_now(step, self._metrics_so_far())

    def close_journal(self) -> None:
        if self.journal:
            self.journal.close()

    def export(self) -> None:
        pulse = partial(self.channel.begin, "exporting", self.engine.total_steps)
        pulse()
        files = export(
            self.engine.model,
            self.assignment.spec,
            self.prepared,
            self.plan.precision if self.engine.device.type != "cpu" else "fp32",
            writer=(self.attempt, self.journal.card) if self.journal else None,
            on_progress=pulse,
        )
        if self.journal:
            self.journal.commit(files, self.board.progress)
        self.peers.barrier()

    def _evaluate(self, step: int) -> float | None:
        if self.prepared.eval is None:
            return None
        self.channel.begin("evaluating", step)
        loss = self.engine.evaluate()
        if not math.isfinite(loss):
            advice, field = (
                ("lower the learning rate", "training.learningRate") if step else ("check the weights", "model.uri")
            )
            raise JobError(
                Reason.NON_FINITE_LOSS, f"the held-out loss is {loss} at step {step}; {advice}", f"spec.{field}"
            )
        return loss

    def _record(self, step: int, result: StepResult, seconds: float, eval_loss: float | None) -> None:
        metrics = StepMetrics(
            step=step,
            loss=result.loss,
            grad_norm=result.grad_norm,
            learning_rate=result.learning_rate,
            tokens=result.tokens,
            trained_tokens=result.trained_tokens,
            tokens_per_second=result.tokens / seconds,
            mfu=self.peak_flops and result.flops / seconds / self.peak_flops,
            eval_loss=eval_loss,
        )
        self.board.show_step(metrics)
        if self.journal:
            self.journal.add(metrics)

    def _metrics_so_far(self) -> bytes:
        return self.journal.metrics_so_far() if self.journal else b""
