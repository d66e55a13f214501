"""Fitting one job to one kind of device: the part that plans for a cluster and for this machine share."""

from dataclasses import dataclass

from finetune_api.errors import JobError
from finetune_api.facts import Facts, ModelFacts
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_operator.placement.labels import Gpu
from finetune_operator.placement.memory import Workload
from finetune_operator.placement.numerics import Numerics, choose_numerics
from finetune_operator.placement.quantities import count, gib
from finetune_operator.placement.shapes import ASSUMED_GPU_MEMORY
from finetune_operator.placement.sizing import Freedom, Shape, Sizing, leanest, size


@dataclass(frozen=True)
class Demand:
    """A job, as far as sizing is concerned."""

    spec: FineTuneJobSpec
    model: ModelFacts
    longest: int
    typical: int
    step_tokens: int
    out_of_memory: int

    @classmethod
    def of(cls, spec: FineTuneJobSpec, facts: Facts | ModelFacts, out_of_memory: int = 0) -> "Demand":
        """With the model's facts alone, examples are taken to be as long as maxLength allows."""
        model = facts.model if isinstance(facts, Facts) else facts
        training = spec.training.resolved(lora=spec.lora is not None, context_length=model.context_length)
        longest = max(1, facts.data.longest if isinstance(facts, Facts) else training.max_length or 0)
        step_tokens = training.tokens_per_step or (training.batch_size or 0) * longest
        typical = facts.data.tokens // max(1, facts.data.examples) if isinstance(facts, Facts) else longest
        return cls(spec, model, longest, typical, step_tokens, out_of_memory)


@dataclass(frozen=True)
class Fit:
    demand: Demand
    gpu: Gpu | None
    numerics: Numerics
    workload: Workload
    sizing: Sizing

    def plan(self, *reasons: str) -> Plan:
        """The plan, without what only a cluster knows."""
        shape, layout, expected = self.sizing
        return Plan(
            vendor=self.gpu.vendor if self.gpu else "cpu",
            gpu=self.gpu.name if self.gpu else None,
            architecture=self.gpu.architecture if self.gpu else None,
            attention=self.numerics.attention,
            precision=self.numerics.precision,
            nodes=shape.nodes,
            processes_per_node=shape.per_node,
            estimated_memory_bytes=expected.total,
            peak_tflops=self.gpu.tflops if self.gpu and self.numerics.precision != "fp32" else None,
            reasons=[*reasons, *self.numerics.reasons, *_layout_reasons(self), *_warnings(self)],
            **layout._asdict(),
        )


def fit(demand: Demand, gpu: Gpu | None, shapes: tuple[Shape, ...]) -> Fit:
    """Raises JobError with the numbers."""
    spec = demand.spec
    numerics = choose_numerics(spec.runtime, demand.model, gpu)
    workload = Workload(
        model=demand.model,
        lora_rank=spec.lora.rank if spec.lora else None,
        compute_bytes=4 if numerics.precision == "fp32" else 2,
        longest=demand.longest,
        eager=numerics.attention == "eager",
    )
    freedom = _freedom(demand, on_cpu=gpu is None)
    sizing = size(workload, freedom, shapes, demand.out_of_memory)
    if sizing is None and demand.out_of_memory and size(workload, freedom, shapes):
        raise JobError(Reason.GPU_OUT_OF_MEMORY, f"no leaner plan is left; {ways_to_fit(spec)}", "spec.resources.gpus")
    if sizing is None:
        sizing = leanest(workload, freedom, shapes[-8:])
        # An assumed memory size is no ground for refusing a count that the user chose.
        if not (gpu and gpu.memory is None and spec.resources.gpus != "auto" and not demand.out_of_memory):
            raise JobError(Reason.DOES_NOT_FIT, _too_large(demand, gpu, sizing), "spec.resources.gpus")
    return Fit(demand, gpu, numerics, workload, sizing)


def _freedom(demand: Demand, *, on_cpu: bool) -> Freedom:
    runtime = demand.spec.runtime
    # A model's own code may bypass the attention function that context parallelism needs.
    degree = 1 if runtime.context_parallel == "auto" and demand.model.remote_code else runtime.context_parallel
    # On CPU small micro-batches stay in the caches, but a shared prefix pays only over several examples.
    fastest, busy = (min(max(3 * demand.typical, 512), 4096), 0) if on_cpu else (16_384, 2048)
    return Freedom(degree, runtime.activation_checkpointing, demand.step_tokens, fastest, busy)


def _breakdown(sizing: Sizing) -> str:
    parts = sizing.estimate
    return (
        f"{gib(parts.total)} (weights {gib(parts.weights)}, gradients and optimizer {gib(parts.optimizer)}, "
        f"activations {gib(parts.activations)}, buffers {gib(parts.buffers)})"
    )


def _too_large(demand: Demand, gpu: Gpu | None, sizing: Sizing) -> str:
    ranks = count(sizing.shape.ranks, "GPU" if gpu else "CPU rank")
    return (
        f"with {ranks} and examples of {demand.longest:,} tokens, each needs {_breakdown(sizing)} "
        f"but has {gib(sizing.shape.budget)} to use"
    )


def ways_to_fit(spec: FineTuneJobSpec) -> str:
    options = {
        "raise resources.gpus or set it to auto": spec.resources.gpus not in ("auto", 0),
        "use more or larger GPUs": spec.resources.gpus in ("auto", 0),
        "raise or remove resources.nodes": spec.resources.nodes is not None,
        "set lora": spec.lora is None,
        "allow runtime.activationCheckpointing": spec.runtime.activation_checkpointing == "never",
        "set runtime.contextParallel to auto": spec.runtime.context_parallel != "auto",
        "set runtime.precision to auto": spec.runtime.precision == "fp32" and spec.resources.gpus != 0,
    }
    return f"{', '.join(option for option, applies in options.items() if applies)}, or lower training.maxLength"


def _layout_reasons(fitted: Fit) -> list[str]:
    (shape, layout, _), demand = fitted.sizing, fitted.demand
    runtime = demand.spec.runtime
    limit = f" of {gib(shape.budget)} usable" if shape.budget != float("inf") else ""
    reasons = [
        f"memory: each rank needs about {_breakdown(fitted.sizing)}{limit}, "
        f"with micro-batches of {layout.micro_batch_tokens:,} tokens and examples of up to {demand.longest:,}"
    ]
    if layout.activation_checkpointing and runtime.activation_checkpointing == "auto":
        reasons.append("activation checkpointing: the activations do not fit without it")
    if layout.context_parallel > 1 and runtime.context_parallel == "auto":
        reasons.append(f"context parallelism {layout.context_parallel}: the longest example does not fit otherwise")
    if layout.keep_gathered:
        reasons.append("whole weights and gradients fit on each rank, so shards communicate once a step")
    if layout.shard_size < shape.ranks:
        copies = shape.ranks // layout.shard_size
        reasons.append(f"{copies} copies of the weights, each over {count(layout.shard_size, 'rank')}: less traffic")
    if demand.out_of_memory:
        reasons.append(f"leaner than the estimate asks, after {count(demand.out_of_memory, 'out-of-memory failure')}")
    return reasons


def _warnings(fitted: Fit) -> list[str]:
    gpu, context = fitted.gpu, fitted.demand.model.context_length
    warnings = []
    if gpu and not (gpu.memory and gpu.architecture):
        assumed = "" if gpu.memory else f", so {gib(ASSUMED_GPU_MEMORY)} of memory is assumed"
        labeller = "GPU Feature Discovery" if gpu.vendor == "nvidia" else "AMD's node labeller"
        warnings.append(f"unknown GPU{assumed}: install {labeller}, or add the model to the chart's gpus.catalogue")
    if gpu and gpu.sharing == "time-sliced":
        warnings.append("a time-sliced GPU shares its memory with other pods, which the estimate cannot count")
    groups = fitted.sizing.shape.ranks // fitted.sizing.layout.context_parallel
    training = fitted.demand.spec.training
    if training.tokens_per_step is None and (examples := fitted.demand.step_tokens // fitted.demand.longest) < groups:
        warnings.append(f"a step of {count(examples, 'example')} keeps only some of {groups} data-parallel ranks busy")
    if context and fitted.demand.longest > context:
        warnings.append(f"examples of {fitted.demand.longest:,} tokens exceed the model's context of {context:,}")
    return warnings
