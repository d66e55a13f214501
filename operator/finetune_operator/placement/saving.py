"""What a job writes to its output: how much space that takes, whether the volume has it, and how long a save takes."""

import math

from finetune_api.errors import JobError
from finetune_api.facts import Facts, OutputFacts
from finetune_api.plan import Plan, Storage
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_operator.placement.duration import evaluations, training_length
from finetune_operator.placement.fitting import SizedJob
from finetune_operator.placement.quantities import count, size_text
from finetune_operator.placement.workload import FP32

_HALF = 2
# These rates of writing are assumed and not measured. They are about those of a network disk and of a file server.
_NODE_WRITE_BYTES = 250e6
_STORE_WRITE_BYTES = 2e9


def with_storage(plan: Plan, job: SizedJob) -> Plan:
    """Returns the plan with the output space that the run needs.

    A short run saves fewer checkpoints than it may keep. A job of no steps writes neither checkpoints nor an export.
    """
    if job.workload.only_evaluates:
        return plan
    found = job.request.output or OutputFacts(free_bytes=0)
    size, export = job.workload.checkpoint_bytes, _export_bytes(job)
    saves, may_keep = _saves(job), _kept_checkpoints(job.request.spec)
    checkpoints, total = found.checkpoints, found.checkpoint_bytes + export
    if saves:
        # The oldest checkpoint is deleted only once the new one is complete, and the export follows the last save.
        checkpoints, at_the_end = (min(found.checkpoints + saves, most) for most in (may_keep + 1, may_keep))
        total = max(checkpoints * size, at_the_end * size + export, found.checkpoint_bytes + size)
    storage = Storage(total_bytes=total, checkpoints=checkpoints, checkpoint_bytes=size, export_bytes=export)
    return plan.model_copy(update={"storage": storage}).with_reason(f"storage: the output needs {_describe(storage)}")


def _describe(storage: Storage) -> str:
    checkpoints = f"{count(storage.checkpoints, 'checkpoint')} of {size_text(storage.checkpoint_bytes)}"
    return (
        f"{size_text(storage.total_bytes)}, for up to {checkpoints} and an export of {size_text(storage.export_bytes)}"
    )


def refuse_without_space(plan: Plan, spec: FineTuneJobSpec, facts: Facts) -> None:
    """Raises JobError if preparation has measured less space than the run needs."""
    if facts.output is None or plan.storage is None:
        return
    needed = plan.storage.total_bytes
    # Preparation does not measure the adapters in these cases, so only merged/ is sure to need its space.
    if spec.lora and (facts.model.adapter_rank or (facts.model.remote_code and spec.lora.target_modules)):
        needed = _HALF * facts.model.parameters if spec.output.merged else 0
    if needed > _available_bytes(facts.output):
        problem = f"the output needs {_describe(plan.storage)}, but its volume has room for only"
        message = f"{problem} {size_text(_available_bytes(facts.output))}; {_disk_space_advice(spec)}"
        raise JobError(Reason.DISK_FULL, message, "spec.output.uri")


def with_space_warning(plan: Plan, spec: FineTuneJobSpec, measured: OutputFacts | None, capacity: int | None) -> Plan:
    """Returns the plan with a LowDiskSpace warning if the output may run out of space.

    `capacity` is what the output's claim states. Many volumes do not enforce it, so it is used only if the free space
    was not measured.
    """
    if plan.storage is None:
        return plan
    total, most = plan.storage.total_bytes, _kept_checkpoints(spec) + 1
    if measured and _available_bytes(measured) < max(total, most * plan.storage.checkpoint_bytes):
        problem = f"the output's volume has room for {size_text(_available_bytes(measured))}, which may not be enough"
        problem += f": a run that is slow or interrupted holds up to {count(most, 'checkpoint')} at once"
    elif measured is None and capacity and capacity < total:
        problem = f"the output needs {size_text(total)}, but its claim states a capacity of {size_text(capacity)}"
    else:
        return plan
    return plan.with_warning("LowDiskSpace", f"{problem}; {_disk_space_advice(spec)}")


def stop_seconds(job: SizedJob) -> int:
    """Returns the time to finish one step and write its checkpoint."""
    rate = min(job.sizing.allocation.nodes * _NODE_WRITE_BYTES, _STORE_WRITE_BYTES)
    return math.ceil(job.step_time.seconds + job.workload.checkpoint_bytes / rate)


def _available_bytes(output: OutputFacts) -> int:
    return output.free_bytes + output.checkpoint_bytes


def _kept_checkpoints(spec: FineTuneJobSpec) -> int:
    return spec.checkpoint.keep + (spec.output.select == "best")


def _saves(job: SizedJob) -> int:
    """Returns how many checkpoints the rest of the run saves if nothing interrupts it."""
    spec, found = job.request.spec, job.request.output
    steps = found.steps_left if found and found.steps_left is not None else training_length(job.request)[0]
    if spec.stop:
        return 0 if found and found.checkpoints else 1
    saves = [steps / spec.checkpoint.every_steps]
    if job.peak_tflops:
        saves.append(steps * job.step_time.seconds / 60 / spec.checkpoint.every_minutes)
    if spec.output.select == "best":  # Any evaluation may find a new best step, which is then saved.
        saves.append(evaluations(job.request))
    return min(steps, math.ceil(max(saves)))


def _export_bytes(job: SizedJob) -> int:
    spec = job.request.spec
    whole_model = job.request.model.parameters * job.workload.compute_bytes
    if spec.lora is None:
        return whole_model
    return FP32 * job.workload.trained + (whole_model if spec.output.merged else 0)


def _disk_space_advice(spec: FineTuneJobSpec) -> str:
    options = {
        "enlarge the volume": True,
        "delete other files from it": True,
        "lower checkpoint.keep": spec.checkpoint.keep > 1,
        "turn output.merged off": spec.lora is not None and spec.output.merged,
    }
    return f"{', '.join(option for option, applies in options.items() if applies)}, or name an s3:// output"
