"""The Events to post for a change of status."""

from collections.abc import Iterator
from dataclasses import dataclass

from finetune_api.progress import RuntimeReport, RunWarning
from finetune_api.reasons import Reason
from finetune_api.status import FineTuneJobStatus, Phase
from finetune_operator.decisions.conditions import hardware
from finetune_operator.decisions.updates import followed_by
from finetune_operator.placement.quantities import count

# Any other reason makes a Warning.
_ROUTINE = (
    None,
    Reason.WAITING_FOR_QUEUE,
    Reason.WAITING_FOR_JOB,
    Reason.WAITING_FOR_RESIZE,
    Reason.SUSPENDED,
    Reason.RESIZED,
)


@dataclass(frozen=True)
class Event:
    reason: str
    message: str
    warning: bool = False


def events(old: FineTuneJobStatus, new: FineTuneJobStatus) -> list[Event]:
    return [*_milestones(old, new), *_training(old, new), *_publishing(old, new), *_state(old, new)]


def _milestones(old: FineTuneJobStatus, new: FineTuneJobStatus) -> Iterator[Event]:
    if old.phase == Phase.SUSPENDED and new.phase != Phase.SUSPENDED:
        yield Event("Resumed", "The job is no longer suspended.")
    if new.facts and not old.facts:
        data = new.facts.data
        examples = f"{data.examples} examples with {data.tokens} tokens"
        counts = f"{examples if data.examples else f'{data.eval_examples} held-out examples'} from {data.rows} rows"
        counts += f" ({data.format})"
        yield Event("Prepared", f"{counts}; {data.dropped} rows dropped, {data.truncated} examples truncated.")
        yield from (Event("DataWarning", warning, warning=True) for warning in data.warnings)
    attempt = new.attempt
    if attempt and (old.attempt is None or old.attempt.uid != attempt.uid):
        if (plan := new.plan) is None:
            yield Event("Preparing", f"Created the pod {attempt.name}.")
        else:
            layout = f"{hardware(plan)} on {count(plan.nodes, 'node')}, {plan.attention}, {plan.precision}"
            yield Event("Planned", f"Created the Job {attempt.name}: {layout}. {'; '.join(plan.reasons)}")
            yield from (Event(risk.reason, risk.message, warning=True) for risk in plan.warnings or ())


def _training(old: FineTuneJobStatus, new: FineTuneJobStatus) -> Iterator[Event]:
    known_problems = _tracker_problems(old)
    for problem in _tracker_problems(new):
        if problem not in known_problems:
            yield Event("TrackerFailed", problem, warning=True)
    known_warnings = {warning.reason for warning in _run_warnings(old)}
    for warning in _run_warnings(new):
        if warning.reason not in known_warnings:
            yield Event(warning.reason, warning.message, warning=True)
    if new.runtime and _startup_report(new.runtime) != _startup_report(old.runtime):
        patches = ", ".join(new.runtime.patches) or "none"
        yield Event("Verified", f"The start-up checks passed. Attention: {new.runtime.attention}. Patches: {patches}.")
        yield from (Event("Fallback", note, warning=True) for note in new.runtime.notes)
        if network := new.runtime.network:
            yield Event(
                "Network", f"An all-reduce over {network.transport} ran at {network.gigabytes_per_second} GB/s."
            )
            yield from (Event("SlowNetwork", warning, warning=True) for warning in network.warnings)
        if new.runtime.serving_note:
            yield Event("ServingLimit", new.runtime.serving_note, warning=True)
    if new.attempt and old.attempt and new.attempt.resumed_from_step and not old.attempt.resumed_from_step:
        yield Event("Restored", f"Attempt {new.attempt.number} resumed from step {new.attempt.resumed_from_step}.")
    # Later checkpoints show in the status only: an Event for each would bury the rest.
    if new.checkpoint and not old.checkpoint:
        yield Event("Checkpointed", f"The first checkpoint holds step {new.checkpoint.step}.")


def _publishing(old: FineTuneJobStatus, new: FineTuneJobStatus) -> Iterator[Event]:
    for entry in new.published or ():
        if entry not in (old.published or ()):
            yield Event("Published", f"Published to {entry.described}.")


def _tracker_problems(status: FineTuneJobStatus) -> list[str]:
    return (status.runtime.tracker_problems or []) if status.runtime else []


def _run_warnings(status: FineTuneJobStatus) -> list[RunWarning]:
    return (status.progress.warnings or []) if status.progress else []


def _startup_report(runtime: RuntimeReport | None) -> RuntimeReport | None:
    """Returns the report without the part that changes after the start-up checks."""
    return runtime and runtime.model_copy(update={"tracker_problems": None})


def _state(old: FineTuneJobStatus, new: FineTuneJobStatus) -> Iterator[Event]:
    if (new.phase, new.reason) == (old.phase, old.reason):
        return
    message = followed_by(new.message, f"Field: {new.field}.") if new.field else new.message
    if new.phase == Phase.RESTARTING and new.reason not in _ROUTINE:
        if new.restarts > old.restarts:
            counted = new.restarts - new.restarts_forgiven
            message = followed_by(message, f"This is restart {counted} of those that spec.maxRestarts allows.")
        else:
            message = followed_by(message, "This restart does not count against spec.maxRestarts.")
    if new.reason and new.phase == Phase.SUCCEEDED != old.phase:
        yield Event(new.phase, message)
    if new.reason or new.phase in (Phase.RUNNING, Phase.SUSPENDED, Phase.SUCCEEDED):
        yield Event(str(new.reason or new.phase), message, warning=new.reason not in _ROUTINE)
