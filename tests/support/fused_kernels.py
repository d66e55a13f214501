"""The Triton kernels that Inductor makes of the fused layers, compiled and interpreted on the stand-in CUDA runtime."""

import pkgutil
from contextlib import contextmanager
from dataclasses import dataclass
from importlib import import_module
from unittest import mock

import numpy as np
import torch
import triton
from peft import LoraConfig, inject_adapter_in_model
from torch import nn
from torch._inductor.runtime import triton_helpers
from torch._inductor.runtime.triton_heuristics import CachingAutotuner
from torch._inductor.select_algorithm import extern_kernels
from torch.utils._pytree import tree_leaves
from transformers import AutoModelForCausalLM
from triton.backends.compiler import GPUTarget
from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

from cuda_standin.memory import on_device, on_host
from cuda_standin.values import without_values
from finetune_trainer import kernels
from finetune_trainer.kernels import fp8
from finetune_trainer.kernels.fp8_check import check_fp8
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from finetune_trainer.kernels.layers.cross_entropy import CrossEntropy, LogitTransform
from finetune_trainer.model.experts import is_routed
from finetune_trainer.model.patches.recurrent_state import recurrent_layers
from finetune_trainer.model.transforms.expert_lora import replace_experts_forward
from finetune_trainer.model.transforms.fusing import GPU_FUSIONS
from support.published_models import config_of, shortened

CUDA = torch.device("cuda", 0)
TARGETS = {
    "sm_80": GPUTarget("cuda", 80, 32),
    "sm_90": GPUTarget("cuda", 90, 32),
    "gfx942": GPUTarget("hip", "gfx942", 64),
}
FP8_TARGETS = {f"sm_{capability}": GPUTarget("cuda", capability, 32) for capability in (89, 90, 100)}
# The start-up check's size comes first, as in training. The others range up to the largest micro-batch.
_FIRST_ROWS, _OTHER_ROWS = 1031, (2, 777, 5000, 16_384)
_INTERPRETED_ROWS = 3


@dataclass(frozen=True)
class Call:
    kernel: TokenwiseKernel
    arguments: tuple

    @property
    def label(self):
        described = (list(own.shape[1:] or own.shape) if torch.is_tensor(own) else own for own in self.arguments)
        return f"{name_of(self.kernel)}({', '.join(map(str, described))})"

    @property
    def is_fp8(self):
        return self.kernel.function.__module__ == fp8.__name__

    def with_rows(self, change):
        if self.is_fp8:  # Its second matrix is a weight.
            return [change(self.arguments[0]), self.arguments[1]]
        return [change(own) if torch.is_tensor(own) and own.ndim > 1 else own for own in self.arguments]

    def launch_empty(self, rows):
        self.kernel(*self.with_rows(lambda own: own.new_empty(rows, *own.shape[1:])))


def name_of(kernel):
    return f"{kernel.function.__module__.rpartition('.')[2]}.{kernel.function.__name__}"


def defined_kernels():
    """The name of every TokenwiseKernel in the trainer's kernels/ folder."""
    modules = (import_module(own.name) for own in pkgutil.walk_packages(kernels.__path__, f"{kernels.__name__}."))
    return {name_of(own) for module in modules for own in vars(module).values() if isinstance(own, TokenwiseKernel)}


def mixture_layer(name, adapted=False):
    """The first experts of a published model, on the meta device. With `adapted` they have adapters and are trained."""
    with torch.device("meta"):
        experts = next(filter(is_routed, AutoModelForCausalLM.from_config(config_of(name)).modules()))
        model = nn.ModuleDict({"experts": experts})
        if adapted:
            adapter = LoraConfig(r=16, target_modules=[], target_parameters=["gate_up_proj", "down_proj"])
            inject_adapter_in_model(adapter, model)
    replace_experts_forward(model.requires_grad_(adapted))
    return experts


def checked_calls():
    """The calls that the start-up checks of GPU_FUSIONS make, with their values, for a trained and a frozen model."""
    with torch.device("meta"):
        llama, gemma = (AutoModelForCausalLM.from_config(shortened(name, 1)) for name in ("Llama-3.1-8B", "Gemma-3-1B"))
        hybrids = (AutoModelForCausalLM.from_config(shortened(name, 4)) for name in ("Nemotron-H-8B", "Qwen3.5-9B"))
        mamba, linear = (recurrent_layers(model)[0].norm for model in hybrids)
    losses = CrossEntropy(llama.config.vocab_size, LogitTransform()), CrossEntropy(5003, LogitTransform(0.5, cap=3.0))
    experts = map(mixture_layer, ("Qwen3-30B-A3B", "gpt-oss-20b", "Nemotron-3-Nano-30B-A3B"))
    modules = list(nn.ModuleList([llama, gemma.requires_grad_(False), mamba, linear, *losses, *experts]).modules())
    calls, launch = [], TokenwiseKernel.launch

    def record(kernel, *arguments):
        calls.append(Call(kernel, tuple(own.detach() if torch.is_tensor(own) else own for own in arguments)))
        return launch(kernel, *arguments)

    with mock.patch.object(TokenwiseKernel, "launch", record):
        for fusion in GPU_FUSIONS:
            for layers in fusion.layers_by_variant(modules):
                fusion.sample(layers[0], CUDA, torch.bfloat16, fused=True)
        check_fp8((192, 128), CUDA)
    return {call.label: call for call in calls}


@dataclass(frozen=True)
class Compiled:
    kernel: str
    binary_bytes: dict
    """For each target, the size of each Triton kernel that the call launches."""
    graphs: int
    """How often torch.compile compiled the function, over all numbers of rows."""
    direct_call_launches_the_same: bool


def compile_all():
    calls = checked_calls()
    with _inductor():
        return {label: _compile(call) for label, call in calls.items()}


def _compile(call):
    counters = torch._dynamo.utils.counters["stats"]
    graphs_before = counters["unique_graphs"]
    with _launches() as first:
        call.launch_empty(_FIRST_ROWS)
    with _launches() as direct, _without_torch_compile(call.kernel):
        call.launch_empty(_FIRST_ROWS)
    for rows in _OTHER_ROWS:
        call.launch_empty(rows)
    targets = FP8_TARGETS if call.is_fp8 else TARGETS
    sizes = {name: [len(_binary(tuner, target)) for tuner in first] for name, target in targets.items()}
    return Compiled(name_of(call.kernel), sizes, counters["unique_graphs"] - graphs_before, direct == first)


def _binary(tuner, target):
    """Inductor wrote the source for the stand-in's card. A wavefront of AMD's is as wide as two warps."""
    config, meta = tuner.launchers[0].config, tuner.triton_meta
    constants = meta["constants"] | {name: value for name, value in config.kwargs.items() if name in tuner.fn.arg_names}
    source = triton.compiler.ASTSource(tuner.fn, meta["signature"], constants, meta["configs"][0])
    warps = max(config.num_warps * 32 // target.warp_size, 1)
    return triton.compile(source, target=target, options={"num_warps": warps}).kernel


def interpret_all():
    """Each call's largest relative error through torch.compile, and then through the direct call on other rows.

    TRITON_INTERPRET must have been set before Triton was imported.
    """
    calls = checked_calls()
    # The interpreter has no libdevice.
    functions = {name: getattr(np, name) for name in ("exp", "exp2", "floor", "log", "log2", "tanh")}
    for name, function in (functions | {"rsqrt": lambda x: x**-0.5}).items():
        setattr(triton_helpers.libdevice, name, _elementwise(function))
    # It would run Inductor's own maximum, which differs only in passing on NaN, one element at a time for minutes.
    triton_helpers.max2 = lambda x, axis: triton.language.max(x, axis)
    InterpreterBuilder.create_fp_to_fp = _rounded_to_fp8
    import_module("torch._inductor.kernel.mm")  # It defines the attribute that is replaced here.
    with _inductor(), mock.patch.object(extern_kernels, "_scaled_mm", _scaled_mm_on_host):
        return {label: _interpret(call) for label, call in calls.items()}


def _rounded_to_fp8(_, source, target, rounding):
    """The interpreter's own conversion loses the carry when a value rounds up to a power of two."""
    assert source.dtype.scalar.is_fp32()
    assert target.scalar.is_fp8e4nv()
    return TensorHandle(torch.tensor(source.data).to(torch.float8_e4m3fn).view(torch.uint8).numpy(), target.scalar)


def _scaled_mm_on_host(*operands, out, **options):
    """torch's own FP8 matmul checks its arguments, but computes nothing on the stand-in."""
    torch._scaled_mm(*operands, out=out, **options)
    left, right, left_scale, right_scale = (own.float() for own in on_host(operands))
    on_host(out).copy_((left * left_scale) @ (right * right_scale))


def _elementwise(function):
    return lambda x: triton.language.tensor(TensorHandle(function(x.handle.data), x.handle.dtype), x.type)


def _interpret(call):
    with mock.patch.object(CachingAutotuner, "run"):  # This size only chooses the kernel, and would take minutes.
        call.launch_empty(_FIRST_ROWS)
    first = _error(call, slice(_INTERPRETED_ROWS))
    with _without_torch_compile(call.kernel):
        return first, _error(call, slice(-_INTERPRETED_ROWS, None))


def _error(call, rows):
    arguments = call.with_rows(lambda own: on_device(on_host(own)[rows]))
    found, plain = on_host(call.kernel(*arguments)), call.kernel.function(*on_host(arguments))
    pairs = zip(tree_leaves(found), tree_leaves(plain), strict=True)
    errors = [(own.float() - right.float()).norm() / right.float().norm() for own, right in pairs if right is not None]
    return float(torch.stack(errors).max())


@contextmanager
def _inductor():
    """Inductor folds constants by running kernels, which on the stand-in would put arbitrary numbers into the code."""
    with without_values(), torch._inductor.config.patch(joint_graph_constant_folding=False):
        yield


def _without_torch_compile(kernel):
    return mock.patch.object(kernel, "_compiled", None)


@contextmanager
def _launches():
    launched, run = [], CachingAutotuner.run

    def observed(tuner, *args, **kwargs):
        launched.append(tuner)
        return run(tuner, *args, **kwargs)

    with mock.patch.object(CachingAutotuner, "run", observed):
        yield launched
