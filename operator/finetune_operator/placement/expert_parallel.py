"""Which expert-parallel degrees a job may have, and what a plan says about the one that it got."""

from typing import Literal

from finetune_api.errors import JobError
from finetune_api.facts import UNDIVIDED_MIXTURES, ModelFacts
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_operator.placement.workload import TrainingLayout, Workload

FIELD = "spec.runtime.expertParallel"


def refuse_impossible_degree(spec: FineTuneJobSpec, model: ModelFacts | None) -> None:
    degree = spec.runtime.expert_parallel
    if degree in ("auto", 1):
        return
    assert isinstance(degree, int)
    if spec.runtime.compile:
        raise JobError(Reason.INVALID_SPEC, "it cannot be combined with runtime.compile; set it to auto", FIELD)
    if model is None:
        return
    if problem := _why_indivisible(model):
        raise JobError(Reason.MODEL_UNSUPPORTED, f"{problem}; set it to auto", FIELD)
    if (experts := _experts_per_layer(model)) % degree:
        divisors = ", ".join(str(number) for number in range(1, experts + 1) if experts % number == 0)
        message = f"{degree} does not divide the model's {experts} experts; set it to auto or to one of {divisors}"
        raise JobError(Reason.INVALID_SPEC, message, FIELD)


def allowed_degree(spec: FineTuneJobSpec, model: ModelFacts, *, on_cpu: bool) -> Literal["auto"] | int:
    """Returns the spec's degree, or 1 where `auto` has no choice or cannot tell that it would be faster.

    The step time that it compares covers neither CPUs nor generation, in which every token would wait for all ranks.
    """
    refuse_impossible_degree(spec, model)
    is_untimed = on_cpu or spec.generates or spec.training.only_evaluates
    if spec.runtime.expert_parallel == "auto" and (is_untimed or spec.runtime.compile or _why_indivisible(model)):
        return 1
    return spec.runtime.expert_parallel


def expert_parallel_reasons(spec: FineTuneJobSpec, workload: Workload, layout: TrainingLayout) -> list[str]:
    degree = layout.expert_parallel
    if degree == 1:
        return []
    experts = _experts_per_layer(workload.model)
    reason = f"expert parallelism {degree}: each rank computes {experts // degree} of a layer's {experts} experts"
    if spec.runtime.expert_parallel == "auto":
        reason += ", because a layout that gathers all of them would be slower, or would not fit"
    if spec.generates:
        reason += "; the built-in sampler is slower with it, since ranks exchange tokens in every decoding step"
    return [reason]


def _why_indivisible(model: ModelFacts) -> str | None:
    if not _experts_per_layer(model):
        return "this model has no experts to divide among ranks"
    if model.remote_code:
        return "experts cannot be divided in a model's own code, which model.trustRemoteCode runs"
    if model.model_type in UNDIVIDED_MIXTURES:
        return f"the experts of a {model.model_type} model cannot be divided among ranks"
    return None


def _experts_per_layer(model: ModelFacts) -> int:
    return model.sublayers.experts.count if model.sublayers and model.sublayers.experts else 0
