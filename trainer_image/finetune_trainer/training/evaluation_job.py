"""A job of no steps, which evaluates its model once and exports nothing."""

from finetune_api.assignment import Assignment
from finetune_api.progress import RuntimeReport
from finetune_trainer.base.mesh import Axis
from finetune_trainer.monitoring.progress import ProgressState
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.training.held_out import Evaluations
from finetune_trainer.training.recorder import RunRecorder, new_record
from finetune_trainer.training.trainer import Trainer


def evaluate_once(
    assignment: Assignment,
    trainer: Trainer,
    evaluations: Evaluations,
    runtime: RuntimeReport,
    attempt: OutputAttempt,
    peers: Axis,
    progress_state: ProgressState,
    began: float,
) -> None:
    plan = assignment.plan
    assert plan is not None
    evaluations.answer_before_training()
    held_out = evaluations.evaluate(0)
    results = evaluations.conclude(0, held_out)
    progress_state.best_metric = evaluations.best_metric
    progress_state.start(runtime, 0, held_out, [])
    progress_state.finish(None, 0, results.held_out, results.score)
    if peers.is_rank_zero:
        record = new_record(assignment, trainer.prepared, plan, runtime, 0, held_out, evaluations.best_metric, [])
        recorder = RunRecorder(attempt, plan, record, [], began, assignment.submitter)
        recorder.close()
        recorder.commit({}, {}, progress_state.progress, results)
    peers.barrier()
