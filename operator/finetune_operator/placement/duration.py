"""A rough estimate of how long a plan trains, from the step time by which its layout was chosen."""

import math

from finetune_api.plan import Estimate, Plan
from finetune_operator.placement.fitting import SizedJob
from finetune_operator.placement.quantities import count
from finetune_operator.placement.request import SizingRequest
from finetune_operator.placement.sampling import batches_for
from finetune_operator.placement.timing import generation_seconds, grading_seconds, matmul_passes

_ASSUMED_EXAMPLES = 10_000
_DEFAULT_EVALUATIONS = 4


def estimate_duration(job: SizedJob, plan: Plan) -> Estimate | None:
    """Estimates the time and the GPU-hours of training. Returns None if the device's speed is unknown."""
    if plan.peak_tflops is None:
        return None
    seconds, basis = run_seconds(job)
    seconds = math.ceil(seconds)
    return Estimate(seconds=seconds, gpu_hours=float(f"{seconds * plan.ranks / 3600:.3g}"), basis=basis)


def run_seconds(job: SizedJob) -> tuple[float, str]:
    """Returns the time of the whole run, and what it assumes. On an unknown device it serves only to compare sizes."""
    seconds, basis = _evaluation(job) if job.workload.only_evaluates else _training(job)
    if (generation := job.workload.generation) and generation.prompts:
        rounds = 1 + evaluations(job.request)
        one_round = _sampling_seconds(job, math.ceil(generation.prompts / job.sizing.allocation.ranks))
        one_round += generation.prompts * grading_seconds(job.workload, job.options.rates)  # Rank 0 grades them all.
        seconds += rounds * one_round
        answers = count(generation.prompts, "answer")
        basis += f", and {count(rounds, 'round')} of {answers} in up to {one_round:,.0f} s each"
    return seconds, basis


def _training(job: SizedJob) -> tuple[float, str]:
    steps, amount = training_length(job.request)
    step_seconds, training = job.step_time.seconds, job.request.spec.training
    if (generation := job.workload.generation) and generation.step_prompts:
        step_seconds *= 1 + job.workload.keeps_reference / matmul_passes(job.workload)
        answers = generation.step_answers(job.sizing.allocation.ranks)
        sampling = _sampling_seconds(job, answers)
        if training.takes_rewards:
            sampling += answers * grading_seconds(job.workload, job.options.rates)
        parts = f"{step_seconds:,.2f} s of training and {sampling:,.1f} s of sampling"
        return steps * (step_seconds + sampling), f"{amount}, in {steps:,} steps of up to {parts}"
    seconds = steps * step_seconds
    # A scoring pass takes each example that the run reaches through the model once, with no backward pass.
    seconds *= 1 + training.scoring_passes / matmul_passes(job.workload) / max(training.epochs or 1, 1)
    return seconds, f"{amount}, in {steps:,} steps of about {step_seconds:,.2f} s"


def _sampling_seconds(job: SizedJob, answers: int) -> float:
    """Returns the time in which a rank generates so many answers with the built-in sampler. vLLM should take less."""
    assert job.sampler is not None
    assert job.workload.generation is not None
    (allocation, layout, _), sampling = job.sizing, job.sampler.settings
    one_batch = generation_seconds(job.workload, layout, allocation, sampling, job.options.rates)
    return batches_for(answers, job.workload.generation, sampling) * one_batch


def _evaluation(job: SizedJob) -> tuple[float, str]:
    request = job.request
    if request.spec.training.takes_rewards:
        return 0, "no loss, as the rows are only prompts"
    batches = math.ceil(request.held_out_examples / request.batch.examples)
    seconds = (1 + request.spec.training.scoring_passes) * batches * job.step_time.seconds
    assumed = "" if request.data else f" of {request.batch.mean_length:,} tokens, since the data has not been read"
    return seconds, f"the loss of {count(request.held_out_examples, 'example')}{assumed}"


def evaluations(request: SizingRequest) -> int:
    """Returns how many evaluations follow the one before step 1."""
    steps, every = training_length(request)[0], request.spec.monitoring.eval_every_steps
    return math.ceil(steps / every) if every else min(steps, _DEFAULT_EVALUATIONS)


def training_length(request: SizingRequest) -> tuple[int, str]:
    """Returns the number of steps in the whole run, and a phrase for the amount of data that this assumes."""
    training, batch = request.spec.training.resolved(lora=False), request.batch
    if training.max_steps is not None:
        tokens = training.max_steps * batch.examples * batch.mean_length
        return training.max_steps, f"{tokens:,} tokens" if request.data else f"up to {tokens:,} tokens"
    examples = max(1, request.data.examples) if request.data else request.spec.dataset.max_rows or _ASSUMED_EXAMPLES
    epochs = training.epochs or 1
    examples *= training.answers_per_prompt or 1
    amount = f"{round(epochs * examples * batch.mean_length):,} tokens"
    if request.data is None:
        amount = f"{examples:,} examples of {batch.mean_length:,} tokens, since the data has not been read"
    return math.ceil(epochs * math.ceil(examples / batch.examples)), amount
