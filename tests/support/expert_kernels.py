"""The Triton kernels of experts, compiled for several GPUs and interpreted, on the stand-in CUDA runtime."""

from contextlib import contextmanager
from dataclasses import dataclass
from unittest import mock

import numpy as np
import torch
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import driver, interpreter
from triton.runtime.jit import JITFunction

from cuda_standin.values import without_values
from finetune_trainer.base.comparison import CheckFailed
from finetune_trainer.kernels.experts import fusion, triton_kernels
from finetune_trainer.kernels.experts.fusion import FusedExperts
from finetune_trainer.kernels.experts.grouped import Routing, Rows, TorchMatmuls
from finetune_trainer.kernels.experts.triton_matmuls import TritonMatmuls
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from support.experts import KINDS, METHODS, Layer, too_far_in_half_precision
from support.fused_kernels import CUDA, TARGETS, mixture_layer
from support.stock import differences

ALL_TARGETS = TARGETS | {"sm_89": GPUTarget("cuda", 89, 32)}


@dataclass(frozen=True)
class Binary:
    kernel: str
    shared_bytes: int
    matrix_instructions: bool
    tf32: bool
    atomics: bool


def compile_for(target_name, dtype):
    """Returns the binaries of the start-up check for trained and adapted experts, and those that training adds."""
    target, compiled, run = ALL_TARGETS[target_name], {}, JITFunction.run

    def compile_only(kernel, *arguments, **options):
        binary = run(kernel, *arguments, **options | {"warmup": True})
        compiled[binary.hash] = binary

    layer = mixture_layer("Qwen3-30B-A3B", adapted=True)
    with (
        without_values(),
        mock.patch.object(JITFunction, "run", compile_only),
        mock.patch.object(driver.active, "get_current_target", return_value=target),
        mock.patch.object(triton_kernels, "torch", _torch_for(target)),
        mock.patch.object(TokenwiseKernel, "launch", lambda kernel, *arguments: kernel.function(*arguments)),
        mock.patch.object(torch.Tensor, "any", return_value=False),
    ):
        for kernel in (triton_kernels._sort, triton_kernels._matmul, triton_kernels._outer):
            kernel.device_caches.clear()
        FusedExperts().sample(layer, CUDA, dtype, fused=True)
        checked = len(compiled)
        with mock.patch.object(fusion, "_MOST_TIMED_BYTES", 2**28):
            for tokens in (1, 777, 4096):
                FusedExperts().workload(layer, CUDA, dtype, tokens)()
    return [_described(binary) for binary in compiled.values()], len(compiled) - checked


def _torch_for(target):
    return mock.Mock(float32=torch.float32, version=mock.Mock(hip=target.backend == "hip"))


def _described(binary):
    code = binary.asm.get("ptx") or binary.asm["amdgcn"]
    has = [
        any(word in code for word in words) for words in (("mma.", "v_mfma"), ("tf32", "xf32"), ("atom.", "_atomic_"))
    ]
    return Binary(binary.name, binary.metadata.shared, *has)


@contextmanager
def _interpreted():
    """Mends the interpreter's bf16, which it multiplies as integers and truncates where a GPU rounds.

    TRITON_INTERPRET must have been set before Triton was imported. The kernels then run on the CPU's tensors.
    """
    builder = interpreter.InterpreterBuilder
    dot, truncate = builder.create_dot, builder.create_fp_trunc

    def widened(operand):
        if operand.dtype.scalar != tl.bfloat16:
            return operand
        return interpreter.TensorHandle((operand.data.astype(np.uint32) << 16).view(np.float32), tl.float32)

    def rounded(self, source, dtype):
        if dtype.scalar != tl.bfloat16:
            return truncate(self, source, dtype)
        return interpreter.TensorHandle(torch.tensor(source.data).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)

    with (
        mock.patch.object(builder, "create_dot", lambda self, a, b, *rest: dot(self, widened(a), widened(b), *rest)),
        mock.patch.object(builder, "create_fp_trunc", rounded),
        mock.patch.object(TokenwiseKernel, "launch", lambda kernel, *arguments: kernel.function(*arguments)),
    ):
        yield


def differences_from_stock():
    """What differs from stock transformers and PEFT, for each kind of experts and each way to train them."""
    cases = [(Layer(kind, method), torch.float32) for kind in KINDS for method in METHODS]
    cases += [(Layer(kind, "lora"), torch.bfloat16) for kind in KINDS]
    cases += [(Layer(kind, "full"), dtype) for kind in list(KINDS)[:2] for dtype in (torch.bfloat16, torch.float16)]
    wrong = {}
    with _interpreted():
        for layer, dtype in cases:
            found = layer.step(layer.own(FusedExperts()), dtype=dtype)
            if dtype == torch.float32:
                wrong[layer, dtype] = differences(found, layer.step(layer.stock()))
            else:
                wrong[layer, dtype] = too_far_in_half_precision(layer, found[1], dtype)
        empty = Layer("gated", "lora", tokens=0)
        wrong[empty] = [name for name, own in empty.step(empty.own(FusedExperts()))[1].items() if own.any()]
    return wrong


def check_with_and_without_a_fault():
    """Returns the failure of the start-up check in bf16, or None. The fault drops the last row of every expert."""
    ((layer,),) = FusedExperts().layers_by_variant(Layer("gated", "lora").own().modules())
    outer = triton_kernels.grouped_outer

    def failure():
        try:
            FusedExperts().check(layer, torch.device("cpu"), torch.bfloat16)
        except CheckFailed as failed:
            return str(failed)

    def shifted(*arguments):
        outer(*arguments[:4], (arguments[4] - 1).clamp(min=0), arguments[5])

    with _interpreted(), mock.patch.object(fusion, "sample_token_count", return_value=150):
        right = failure()
        with mock.patch.object(triton_kernels, "grouped_outer", shifted):
            return right, failure()


def errors_at_large_sizes():
    """Compares with torch on more experts and slots than a kernel reads at once, and on several groups of tiles."""
    random, errors = torch.Generator().manual_seed(0), {}
    with _interpreted():
        index = torch.randint(3, (1500, 3), generator=random)
        pairs = zip(TritonMatmuls().route(index, 4)[:3], TorchMatmuls().route(index, 4), strict=False)
        errors["sort"] = max(float((own - right).abs().max()) for own, right in pairs)
        for name, experts, inputs, outputs in (("many experts", 260, 16, 16), ("many tiles", 2, 600, 136)):
            routing = TorchMatmuls().route(torch.randint(experts, (350, 2), generator=random), experts)
            x, stack = (
                torch.randn(350, inputs, generator=random),
                torch.randn(experts, inputs, outputs, generator=random),
            )
            results = []
            for matmuls in (TritonMatmuls(), TorchMatmuls()):
                product = matmuls.multiply(matmuls.gather(x, routing), stack, routing, unsort=True)
                results.append((product, matmuls.outer(matmuls.gather(x, routing), Rows(product), routing)))
            errors[name] = max(float((own - right).norm() / right.norm()) for own, right in zip(*results, strict=True))
        errors["64-bit offsets"] = _error_beyond_32_bits(random)
    return errors


def _error_beyond_32_bits(random):
    """The last token and the last expert start at element 2**31. Only the pages that are used take any memory."""
    memory = torch.empty(2**31 + 512, dtype=torch.float16)
    memory[2**31 :] = torch.randn(512, generator=random)
    tokens, stack = memory.view(-1, 16), memory.as_strided((3, 16, 16), (2**30, 16, 1))
    routing = Routing(torch.tensor([0]), torch.tensor([len(tokens) - 1]), torch.tensor([0, 0, 1], dtype=torch.int32), 1)
    rows = TritonMatmuls().gather(tokens, routing)
    found = TritonMatmuls().multiply(rows, stack, routing), TritonMatmuls().outer(rows, rows, routing)[2]
    last = tokens[-1:].float()
    pairs = zip(found, (last @ stack[2].float(), last.T @ last), strict=True)
    return max(float((own - right).norm() / right.norm()) for own, right in pairs)
