"""A rough estimate of how long a plan trains, from the step time by which its layout was chosen."""

import math

from finetune_api.plan import Estimate, Plan
from finetune_operator.placement.fitting import SizedJob
from finetune_operator.placement.request import SizingRequest
from finetune_operator.placement.timing import matmul_passes

_ASSUMED_EXAMPLES = 10_000


def estimate_duration(job: SizedJob, plan: Plan) -> Estimate | None:
    """Estimates the time and the GPU-hours of training. Returns None if the device's speed is unknown."""
    if plan.peak_tflops is None:
        return None
    steps, amount = training_length(job.request)
    step_seconds, training = job.step_time.seconds, job.request.spec.training
    seconds = steps * step_seconds
    # A scoring pass takes each example through the model once, with no backward pass.
    seconds *= 1 + training.scoring_passes / matmul_passes(job.workload) / (training.epochs or 1)
    seconds = math.ceil(seconds)
    basis = f"{amount}, in {steps:,} steps of about {step_seconds:,.2f} s"
    return Estimate(seconds=seconds, gpu_hours=float(f"{seconds * plan.ranks / 3600:.3g}"), basis=basis)


def training_length(request: SizingRequest) -> tuple[int, str]:
    """Returns the number of steps in the whole run, and a phrase for the amount of data that this assumes."""
    training, batch = request.spec.training.resolved(lora=False), request.batch
    if training.max_steps:
        tokens = training.max_steps * batch.examples * batch.mean_length
        return training.max_steps, f"{tokens:,} tokens" if request.data else f"up to {tokens:,} tokens"
    examples = max(1, request.data.examples) if request.data else request.spec.dataset.max_rows or _ASSUMED_EXAMPLES
    epochs = training.epochs or 1
    amount = f"{epochs * examples * batch.mean_length:,} tokens"
    if request.data is None:
        amount = f"{examples:,} examples of {batch.mean_length:,} tokens, since the data has not been read"
    return epochs * math.ceil(examples / batch.examples), amount
