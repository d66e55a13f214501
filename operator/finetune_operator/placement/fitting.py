"""Sizes one job for one kind of device and explains the result. Plans for a cluster and for this machine use it."""

from dataclasses import dataclass, replace
from typing import get_args

from finetune_api.errors import JobError
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.sources import Quantization
from finetune_api.spec.training import DEFAULT_WINDOW, LoraSpec
from finetune_operator.placement import vllm
from finetune_operator.placement.allocations import ASSUMED_GPU_MEMORY, Allocation
from finetune_operator.placement.expert_parallel import allowed_degree, expert_parallel_reasons
from finetune_operator.placement.labels import Gpu
from finetune_operator.placement.layouts import LayoutOptions, Sizing
from finetune_operator.placement.memory import (
    MemoryEstimate,
    micro_batch_estimate,
    reward_model_bytes,
    teacher_bytes,
)
from finetune_operator.placement.numerics import Numerics, choose_numerics
from finetune_operator.placement.quantities import count, gib
from finetune_operator.placement.rates import Network, Rates, rates_of
from finetune_operator.placement.request import SizingRequest
from finetune_operator.placement.sampling import SamplerSizing, sampling_reasons, size_sampler
from finetune_operator.placement.sizing import least_memory_sizing, size
from finetune_operator.placement.speed_reasons import expert_reasons, idle_reasons, speed_reasons
from finetune_operator.placement.timing import StepTime, step_time
from finetune_operator.placement.workload import TrainingLayout, Workload, as_loaded

_OUTLIER_LENGTH_RATIO = 8


@dataclass(frozen=True)
class SizedJob:
    request: SizingRequest
    gpu: Gpu | None
    numerics: Numerics
    workload: Workload
    options: LayoutOptions
    sizing: Sizing
    sampler: SamplerSizing | None
    advice: str = ""
    """Advice on how to free memory, for a job that barely fits."""
    vllm_bytes: int | None = None
    why_no_vllm: str | None = None

    @property
    def step_time(self) -> StepTime:
        allocation, layout, _ = self.sizing
        return step_time(self.workload, layout, allocation, self.options.batch, self.options.rates)

    @property
    def peak_memory(self) -> int:
        """The bytes of one rank's tensors in a step or while it generates, whichever is more."""
        return max(self.sizing.estimate.total, self.sampler.estimate.total if self.sampler else 0)

    @property
    def peak_tflops(self) -> float | None:
        return self.gpu.tflops if self.gpu and self.numerics.precision != "fp32" else None

    def plan(self, *reasons: str) -> Plan:
        """Returns the plan without the pool, the image and the pod's placement, which the caller adds."""
        vllm_fields = {"vllm_bytes": self.vllm_bytes, "why_no_vllm": self.why_no_vllm}
        allocation, layout, _ = self.sizing
        return Plan(
            vendor=self.gpu.vendor if self.gpu else "cpu",
            gpu=self.gpu.name if self.gpu else None,
            architecture=self.gpu.architecture if self.gpu else None,
            attention=self.numerics.attention,
            precision="fp8" if self.numerics.fp8 else self.numerics.precision,
            nodes=allocation.nodes,
            processes_per_node=allocation.per_node,
            sampling=self.sampler and self.sampler.settings.model_copy(update=vllm_fields),
            estimated_memory_bytes=self.peak_memory,
            peak_tflops=self.peak_tflops,
            reasons=[
                *reasons,
                *self.numerics.reasons,
                *_layout_reasons(self),
                *sampling_reasons(self.workload, self.sizing, self.sampler),
                *_vllm_reasons(self),
                *_long_row_reasons(self.request),
                *_speed_reasons(self),
                *_warnings(self),
            ],
            **layout._asdict(),
        )


def fit(
    request: SizingRequest, gpu: Gpu | None, allocations: tuple[Allocation, ...], network: Network = "rdma"
) -> SizedJob:
    """Chooses the precision, the attention kernel, the allocation, the layout and the sampler for one kind of device.

    Raises a JobError that gives the memory needed and available if the job fits none of the allocations.
    """
    job, wanted = _fit_trainer(request, gpu, allocations, network), request.spec.runtime.sampler
    if wanted == "builtin" or not request.spec.training.answers_per_prompt:
        return job
    if not (problem := vllm.unsuitable(request, gpu, job.workload)):
        needed = vllm.least_bytes(job.workload)
        if gpu is None:
            return replace(job, vllm_bytes=needed)
        # With auto, vLLM is no reason to take more GPUs.
        usable = [own for own in allocations if wanted == "vllm" or own.ranks == job.sizing.allocation.ranks]
        with_vllm = _fit_beside_vllm(job, vllm.beside_sleeping_vllm(tuple(usable)), network)
        if with_vllm and not request.vllm_obstacle:
            return with_vllm
        memory = f"it needs {gib(needed)} of each GPU for the whole model and a few answers, beside the trainer's state"
        problem = request.vllm_obstacle if with_vllm else memory
    if wanted == "vllm":
        message = f"vLLM cannot sample for this job on {gpu or 'CPU'}: {problem}; set runtime.sampler to auto"
        raise JobError(Reason.DOES_NOT_FIT, message, "spec.runtime.sampler")
    return replace(job, why_no_vllm=problem)


def _fit_beside_vllm(job: SizedJob, allocations: tuple[Allocation, ...], network: Network) -> SizedJob | None:
    """Returns the job on the fewest GPUs that leave vLLM enough memory, or None."""
    request, workload, needed = job.request, job.workload, vllm.least_bytes(job.workload)
    allocations = tuple(own for own in allocations if own.budget > needed)
    while allocations and size(workload, job.options, allocations, request.out_of_memory):
        job = _fit_trainer(request, job.gpu, allocations, network)
        if (available := vllm.available_bytes(workload, job.sizing, request.out_of_memory)) >= needed:
            return replace(job, vllm_bytes=available)
        allocations = tuple(own for own in allocations if own.ranks > job.sizing.allocation.ranks)
    return None


def _vllm_reasons(job: SizedJob) -> list[str]:
    if job.why_no_vllm:
        return [f"answers are sampled by the built-in sampler and not by vLLM: {job.why_no_vllm}"]
    if not (job.vllm_bytes and job.gpu):
        return []
    return [f"vLLM samples in {gib(job.vllm_bytes)} of each GPU, and keeps {gib(vllm.ASLEEP_BYTES)} while it sleeps"]


def _fit_trainer(
    request: SizingRequest, gpu: Gpu | None, allocations: tuple[Allocation, ...], network: Network
) -> SizedJob:
    spec = request.spec
    numerics = choose_numerics(spec.runtime, request.model, gpu, request.teacher)
    workload = Workload(
        model=as_loaded(request.model),
        lora_rank=(request.model.adapter_rank or spec.lora.rank) if spec.lora else None,
        compute_bytes=4 if numerics.precision == "fp32" else 2,
        longest=request.longest,
        # Only the start-up check knows whether the prompt of a preference pair is computed once. After an OOM, assume
        # that it is not.
        longest_computed=None if request.out_of_memory else _longest_computed(request),
        longest_computed_split=None if request.out_of_memory else _longest_computed(request, is_split=True),
        shares_prompts=spec.training.answers_per_prompt > 1 and _may_share_prefixes(request),
        eager=numerics.attention == "eager",
        on_cpu=gpu is None,
        quantization=spec.model.quantization,
        adapts_experts=_adapts_experts(request),
        images=request.images,
        tower_parameters=(request.model.unused_parameters or 0) if request.images else 0,
        generation=request.generation,
        only_evaluates=spec.training.only_evaluates,
        keeps_reference=spec.training.keeps_reference,
        scores_sequences=spec.training.scores_sequences,
        teacher_model=request.teacher,
        reward_models=request.reward_models,
    )
    options = _layout_options(request, rates_of(gpu, numerics.precision, network), on_cpu=gpu is None)
    sizing = size(workload, options, allocations, request.out_of_memory)
    failed = None
    if request.out_of_memory and workload.generation:
        failed = _fit_trainer(replace(request, out_of_memory=request.out_of_memory - 1), gpu, allocations, network)
        if sizing is None:
            # No layout needs less memory, but it may have been the sampler's batch that did not fit.
            sampler = size_sampler(workload, failed.sizing, request.out_of_memory, failed.sampler)
            if sampler != failed.sampler:
                return replace(failed, request=request, sampler=sampler)
    quantizing = ""
    if sizing is None:
        # The least memory is reached on one of the largest allocations.
        sizing = least_memory_sizing(workload, options, allocations[-8:])
        worth_trying = _worth_trying(sizing, gpu, spec)
        quantizing = _advice_on_quantization(workload, options, allocations, request.out_of_memory)
        if request.out_of_memory and (worth_trying or size(workload, options, allocations)):
            message = f"no plan needs less memory; {memory_advice(spec)}{quantizing}"
            raise JobError(Reason.GPU_OUT_OF_MEMORY, message, "spec.resources.gpus")
        if not worth_trying:
            notes = [*_other_model_reasons(workload, sizing.layout), *_long_row_reasons(request)]
            message = "; ".join([_too_large(request, gpu, workload, sizing) + quantizing, *notes])
            raise JobError(Reason.DOES_NOT_FIT, message, "spec.resources.gpus")
    sampler = size_sampler(workload, sizing, request.out_of_memory, failed.sampler if failed else None)
    return SizedJob(request, gpu, numerics, workload, options, sizing, sampler, quantizing)


def _adapts_experts(request: SizingRequest) -> bool:
    lora = request.spec.lora
    return lora is not None and (lora.experts or bool(request.model.adapter_has_experts))


def _advice_on_quantization(
    workload: Workload, options: LayoutOptions, allocations: tuple[Allocation, ...], out_of_memory: int
) -> str:
    """Returns a clause that names the formats in which the job would fit, if LoRA alone is not enough.

    Quantization changes the result, so the planner never turns it on by itself.
    """
    with_lora = workload
    if not workload.lora_rank:  # LoRA would take the place of training.freeze too.
        with_lora = replace(
            workload, lora_rank=LoraSpec().rank, model=workload.model.model_copy(update={"trained": None})
        )
    if workload.quantization == "nf4" or size(with_lora, options, allocations, out_of_memory):
        return ""
    others = (name for name in get_args(Quantization) if name != workload.quantization)
    fitting = " or ".join(name for name in others if size(replace(with_lora, quantization=name), options, allocations))
    return fitting and f"; it would fit with {'' if workload.lora_rank else 'lora and '}model.quantization: {fitting}"


def _longest_computed(request: SizingRequest, *, is_split: bool = False) -> int | None:
    """Returns the tokens in the longest preference pair with its prompt counted once, if prefix sharing may apply."""
    if not (request.data and _may_share_prefixes(request)):
        return None
    return request.data.longest_computed_split if is_split else request.data.longest_computed


def _may_share_prefixes(request: SizingRequest) -> bool:
    model = request.model
    has_only_attention = model.sublayers is not None and model.sublayers.attention_layers == model.layers
    return has_only_attention and not model.remote_code and request.spec.runtime.packing != "never"


def _worth_trying(smallest_sizing: Sizing, gpu: Gpu | None, spec: FineTuneJobSpec) -> bool:
    """Returns whether to run a job whose estimate exceeds the budget.

    It may still fit without the safety margin, and the memory assumed for an unknown GPU may be far too small.
    """
    if gpu and gpu.memory is None:
        return spec.resources.gpus != "auto"
    return smallest_sizing.estimate.total <= smallest_sizing.allocation.capacity


def _layout_options(request: SizingRequest, rates: Rates, *, on_cpu: bool) -> LayoutOptions:
    runtime = request.spec.runtime
    # Remote code may bypass the attention function that context parallelism needs, and an image with bidirectional
    # attention cannot be split across ranks.
    cannot_split = request.model.remote_code or (request.images is not None and request.images.bidirectional)
    degree = 1 if runtime.context_parallel == "auto" and cannot_split else runtime.context_parallel
    checkpointing = "never" if request.spec.training.only_evaluates else runtime.activation_checkpointing
    options = LayoutOptions(degree, checkpointing, request.batch, rates, longest_computed=_longest_computed(request))
    options = replace(options, expert_parallel=allowed_degree(request.spec, request.model, on_cpu=on_cpu))
    if on_cpu:
        # Small micro-batches stay in a CPU's caches, but a shared prefix saves work only across several examples.
        generation, group = request.generation, 0
        if generation and generation.answers_per_prompt:
            group = generation.longest_prompt + generation.answers_per_prompt * generation.new_tokens
        return replace(options, max_micro_batch=min(max(3 * request.batch.mean_length, group, 512), 4096))
    return options


def _breakdown(parts: MemoryEstimate) -> str:
    optimizer = f"gradients and optimizer {gib(parts.optimizer)}, " if parts.optimizer else ""
    return (
        f"{gib(parts.total)} (weights {gib(parts.weights)}, {optimizer}"
        f"activations {gib(parts.activations)}, buffers {gib(parts.buffers)})"
    )


def _too_large(request: SizingRequest, gpu: Gpu | None, workload: Workload, sizing: Sizing) -> str:
    allocation, layout, needed = sizing
    ranks, available = count(allocation.ranks, "GPU" if gpu else "CPU rank"), gib(allocation.capacity)
    in_micro_batch, generation = micro_batch_estimate(workload, layout, allocation.ranks), workload.generation
    if generation and in_micro_batch.total <= allocation.capacity:
        prompt, remedy = "held-out prompt", "remove the longest held-out rows, or remove graders"
        if request.spec.training.samples_answers:
            prompt, remedy = "prompt", "or remove the longest rows"
        return (
            f"with {ranks}, each needs {gib(needed.total)} to generate one answer of {generation.new_tokens:,} tokens "
            f"to the longest {prompt} of {generation.longest_prompt:,} (the KV cache and activations take "
            f"{gib(needed.activations)}, and no other rank can share them) but has {available} to use; "
            f"lower generation.maxNewTokens, {remedy}"
        )
    return (
        f"with {ranks} and examples of {request.longest:,} tokens, each needs {_breakdown(in_micro_batch)} "
        f"but has {available} to use"
    )


def _long_row_reasons(request: SizingRequest) -> list[str]:
    """Returns a note if a few long rows decide the plan, since every rank needs room for the longest example."""
    data = request.data
    if not (data and data.median_length) or data.longest <= max(
        DEFAULT_WINDOW, _OUTLIER_LENGTH_RATIO * data.median_length
    ):
        return []
    return [
        f"a few long rows decide the size: the longest example has {data.longest:,} tokens and the median "
        f"{data.median_length:,}; to plan for less, remove those rows or truncate them with training.maxLength"
    ]


def memory_advice(spec: FineTuneJobSpec) -> str:
    trains = not spec.training.only_evaluates
    options = {
        "raise resources.gpus or set it to auto": spec.resources.gpus not in ("auto", 0),
        "use more or larger GPUs": spec.resources.gpus in ("auto", 0),
        "raise resources.maxGpus": spec.resources.max_gpus is not None and spec.resources.gpus == "auto",
        "raise or remove resources.nodes": spec.resources.nodes is not None,
        "set lora": trains and spec.lora is None,
        "allow runtime.activationCheckpointing": trains and spec.runtime.activation_checkpointing == "never",
        "set runtime.contextParallel to auto": spec.runtime.context_parallel != "auto",
        "set runtime.expertParallel to auto": spec.runtime.expert_parallel != "auto",
        "set runtime.precision to auto": spec.runtime.precision == "fp32" and spec.resources.gpus != 0,
        "lower generation.maxNewTokens": spec.generates,
        "name a smaller teacher": spec.teacher is not None,
        "name a smaller reward model": any(grader.model for grader in spec.graders or ()),
    }
    applicable = [option for option, applies in options.items() if applies]
    return f"{', '.join(applicable)}, or lower training.maxLength"


def _layout_reasons(job: SizedJob) -> list[str]:
    allocation, layout, _ = job.sizing
    request = job.request
    runtime = request.spec.runtime
    limit = f" of {gib(allocation.budget)} usable" if allocation.budget != float("inf") else ""
    needed = micro_batch_estimate(job.workload, layout, allocation.ranks)
    reasons = [
        f"memory: each rank needs about {_breakdown(needed)}{limit}, "
        f"with micro-batches of {layout.micro_batch_tokens:,} tokens and examples of up to {request.longest:,}"
    ]
    if layout.activation_checkpointing and runtime.activation_checkpointing == "auto":
        blocks = f"{job.workload.recomputed_blocks(layout)} of {count(job.workload.model.layers, 'block')}"
        reasons.append(f"activation checkpointing in {blocks}: a layout with less would not fit, or would be slower")
    if layout.context_parallel > 1 and runtime.context_parallel == "auto":
        why = "the longest example does not fit on one rank, and this degree is the fastest"
        reasons.append(f"context parallelism {layout.context_parallel}: {why}")
    reasons += expert_parallel_reasons(request.spec, job.workload, layout)
    reasons += _trained_reasons(job) + _weight_reasons(job) + _other_model_reasons(job.workload, layout)
    if request.out_of_memory:
        failures = count(request.out_of_memory, "out-of-memory failure")
        reasons.append(f"planned to use less memory than the estimate allows, after {failures}")
    return reasons


def _speed_reasons(job: SizedJob) -> list[str]:
    if job.workload.only_evaluates:
        return []
    time = job.step_time if job.peak_tflops else None
    group_size = job.request.spec.training.answers_per_prompt
    reasons = speed_reasons(job.options.batch, job.options.rates, job.sizing, time, group_size) if time else []
    if job.gpu and job.gpu.architecture:
        reasons += expert_reasons(job.workload, job.options.rates)
    return reasons + idle_reasons(job.options.batch, job.sizing)


def _trained_reasons(job: SizedJob) -> list[str]:
    workload, part = job.workload, job.workload.model.trained
    if part is None or workload.only_evaluates:
        return []
    trained = f"{workload.master_parameters:,} of the model's {workload.model.parameters:,} parameters are trained"
    if workload.lora_rank:
        adapters = f"the adapters have {workload.adapter_parameters:,} parameters"
        trained = f"{adapters}, and {trained} in full" if part.parameters else adapters
    precision = workload.quantization.upper() if workload.quantization else job.numerics.precision
    reasons = [f"{trained}; frozen weights are held in {precision}, with no gradients or optimizer state"]
    if part.backward_layers < workload.model.layers:
        reasons.append(
            f"the backward pass goes through {part.backward_layers} of {count(workload.model.layers, 'block')}"
        )
    return reasons


def _weight_reasons(job: SizedJob) -> list[str]:
    allocation, layout, _ = job.sizing
    if job.workload.only_evaluates:
        sharded = f", and sharded over {count(layout.shard_size, 'rank')}" if layout.shard_size > 1 else ""
        return [f"the job only evaluates, so the weights are frozen in {job.numerics.precision}{sharded}"]
    if allocation.ranks == 1:
        return ["a half-precision copy of the weights fits, so FSDP is not needed"] if layout.keep_gathered else []
    if layout.shard_size == 1 and job.workload.lora_rank:
        trained = "trained weights'" if job.workload.master_parameters else "adapters'"
        return [f"the frozen base fits on each rank, so ranks exchange only the {trained} gradients"]
    reasons = []
    if job.workload.lora_rank and layout.expert_parallel == 1:
        reasons.append("the frozen base is sharded: a copy on each rank would not fit, or would be slower")
    if layout.keep_gathered:
        exchange = "exchange them" if layout.expert_parallel > 1 else "communicate"
        reasons.append(f"whole weights and gradients fit on each rank, so ranks {exchange} only once per step")
    if layout.shard_size < allocation.ranks:
        replicas = allocation.ranks // layout.shard_size
        shards = count(layout.shard_size, "rank")
        reasons.append(f"{replicas} replicas of the weights, each sharded over {shards} (HSDP), for less traffic")
    return reasons


def _other_model_reasons(workload: Workload, layout: TrainingLayout) -> list[str]:
    reasons = []
    if workload.teacher:
        sharded = f", sharded over {count(layout.shard_size, 'rank')}" if layout.shard_size > 1 else ""
        reasons.append(f"the weights include {gib(teacher_bytes(workload, layout))} of the frozen teacher{sharded}")
    if models := workload.reward_models:
        needed, named = gib(reward_model_bytes(workload)), count(models.count, "reward model")
        reasons.append(f"the weights include {needed} for {named}, which cannot be sharded")
    return reasons


def _warnings(job: SizedJob) -> list[str]:
    gpu, context = job.gpu, job.request.model.context_length
    warnings = []
    if not job.sizing.has_margin:
        ways = memory_advice(job.request.spec)
        warnings.append(f"even the layout with the least memory may run out of memory; to be safe, {ways}{job.advice}")
    model = job.workload.model
    has_fused_experts = model.sublayers and model.sublayers.experts and not model.remote_code
    if job.workload.lora_rank and job.workload.trained and has_fused_experts and not job.workload.adapts_experts:
        warnings.append("LoRA does not adapt this model's experts; set lora.experts to true to adapt them too")
    if gpu and not (gpu.memory and gpu.architecture):
        assumed = "" if gpu.memory else f", so {gib(ASSUMED_GPU_MEMORY)} of memory is assumed"
        labeller = "GPU Feature Discovery" if gpu.vendor == "nvidia" else "AMD's node labeller"
        warnings.append(f"unknown GPU{assumed}: install {labeller}, or add the model to the chart's gpus.catalogue")
    if gpu and gpu.sharing == "time-sliced":
        warnings.append("a time-sliced GPU shares its memory with other pods, which the estimate cannot count")
    longest = job.request.longest // job.request.batch.sequences_per_example
    if context and longest > context:
        warnings.append(f"examples of {longest:,} tokens exceed the model's context of {context:,}")
    return warnings
