"""SDPA and eager agree with the definition of attention, and the start-up check catches kernels that do not."""

from dataclasses import replace

import pytest
import torch

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.checks import kernel_choice as choice
from finetune_trainer.checks.kernel import Use, kernel_fault, plain_attention
from finetune_trainer.kernels.attention import segmentwise
from finetune_trainer.kernels.cpu import attention as matmuls
from finetune_trainer.packing.segments import Segments
from support.ranks import run_ranks

CPU = torch.device("cpu")
PLAIN = Use(head_size=16, value_size=16, grouped=True)
VARIANTS = [{}, {"windowed": True}, {"causal": False}, {"causal": False, "windowed": True}, {"value_size": 8}]


@pytest.mark.parametrize("features", VARIANTS, ids=str)
@pytest.mark.parametrize("kernel", [segmentwise.sdpa, segmentwise.eager])
def test_kernels_agree_with_the_definition(kernel, features, monkeypatch):
    monkeypatch.setattr(matmuls, "onednn_pays", lambda: False)
    monkeypatch.setattr(segmentwise, "_QUERY_BLOCK", 50)
    monkeypatch.setattr(segmentwise, "_LARGEST_KEPT_MASK", 50 * 50)

    assert kernel_fault(kernel, replace(PLAIN, **features), CPU, torch.float32) is None


@pytest.mark.parametrize("features", [*VARIANTS, {"grouped": False}], ids=str)
def test_sdpa_agrees_too_on_a_processor_where_it_takes_plain_matmuls(features, monkeypatch):
    monkeypatch.setattr(matmuls, "onednn_pays", lambda: True)
    monkeypatch.setattr(matmuls, "_QUERY_BLOCK", 50)

    assert kernel_fault(segmentwise.sdpa, replace(PLAIN, **features), CPU, torch.float32) is None


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_alone_passes_the_check(dtype):
    assert kernel_fault(segmentwise.eager, replace(PLAIN, softcap=True, sinks=True), CPU, dtype) is None


def wrong_output(*arguments):
    return plain_attention(*arguments) * 1.1


def wrong_gradient(q, k, v, segments, scoring):
    return plain_attention(q, (k + k.detach()) / 2, v, segments, scoring)


def aligned_top_left(q, k, v, segments, scoring):
    def first_keys(rows):
        pieces = zip(rows.split(segments.key_lengths), segments.query_lengths, strict=True)
        return torch.cat([piece[:count] for piece, count in pieces])

    squares = Segments.of(segments.query_lengths, segments.query_lengths)
    return plain_attention(q, first_keys(k), first_keys(v), squares, scoring)


def ignoring(**features):
    return lambda q, k, v, segments, scoring: plain_attention(q, k, v, segments, replace(scoring, **features))


@pytest.mark.parametrize(
    ("kernel", "features", "complaint"),
    [
        (wrong_output, {}, "the output"),
        (wrong_gradient, {}, "the gradient of keys"),
        (aligned_top_left, {}, "the output"),
        (ignoring(softcap=None), {"softcap": True}, "the output"),
        (ignoring(reach=8), {"windowed": True}, "the output"),
        (lambda *arguments: plain_attention(*arguments) * torch.nan, {}, "the output"),
    ],
)
def test_a_wrong_kernel_is_caught_even_at_the_tolerance_of_bf16(kernel, features, complaint):
    def in_fp32(q, k, v, *rest):
        return kernel(q.float(), k.float(), v.float(), *rest)

    assert kernel_fault(in_fp32, replace(PLAIN, **features), CPU, torch.bfloat16).startswith(complaint)


def choose_with_sdpa_wrong_on_the_last_rank(explicit):
    if torch.distributed.get_rank() == 1:
        choice.ADAPTERS["sdpa"] = wrong_gradient
    chosen = choice.choose_kernel(
        "sdpa", choice.Demands([PLAIN], False, "fp32", CPU), explicit=explicit, torch_flash=False
    )
    return chosen.name, chosen.notes


def test_all_ranks_step_down_when_one_finds_a_fault():
    first, second = run_ranks(2, choose_with_sdpa_wrong_on_the_last_rank, False)

    assert first == second
    assert first[0] == "eager"
    assert "sdpa failed the start-up check: the gradient of keys" in first[1][0]


def test_a_kernel_asked_for_by_name_is_never_replaced():
    with pytest.raises(JobError) as raised:
        run_ranks(2, choose_with_sdpa_wrong_on_the_last_rank, True)

    assert (raised.value.reason, raised.value.field) == (Reason.KERNEL_CHECK_FAILED, "spec.runtime.attention")
