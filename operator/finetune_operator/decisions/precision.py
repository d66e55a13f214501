"""Falls back from fp16 to fp32 for a model that overflows fp16. The operator and `finetune run` share this rule."""

from finetune_api.outcome import Failure
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import Cause
from finetune_operator.placement.numerics import as_asked

PRECISION_FIELD = "spec.runtime.precision"
FP32_DOES_NOT_FIT = (
    "The model does not fit in fp32 either. Use GPUs that have bf16, more or larger GPUs, "
    "LoRA, or a lower training.maxLength."
)


def should_retry_in_fp32(spec: FineTuneJobSpec, plan: Plan | None, failure: Cause | Failure) -> bool:
    """Returns whether the trainer blamed fp16, and it was the planner that chose fp16 and not the user."""
    overflowed = failure.reason == Reason.NON_FINITE_LOSS and failure.field == PRECISION_FIELD
    return overflowed and spec.runtime.precision == "auto" and plan is not None and plan.precision == "fp16"


def in_fp32(spec: FineTuneJobSpec) -> FineTuneJobSpec:
    """Returns the spec to give the planner after an overflow."""
    return spec.model_copy(update={"runtime": spec.runtime.model_copy(update={"precision": "fp32"})})


def with_fp32_reason(plan: Plan) -> Plan:
    """Corrects the reasons of a plan made from `in_fp32`, since the planner believes that the user asked for fp32."""
    others = [reason for reason in plan.reasons if reason != as_asked("fp32")]
    return plan.model_copy(update={"reasons": [*others, "fp32: the model overflowed fp16 in an earlier attempt"]})
