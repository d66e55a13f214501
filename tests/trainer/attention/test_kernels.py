"""SDPA and eager agree with the definition of attention, and the start-up check catches kernels that do not."""

from dataclasses import replace

import pytest
import torch

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.comparison import CheckFailed
from finetune_trainer.checks import kernel_choice as choice
from finetune_trainer.checks.kernel import AttentionVariant, KernelCheck, plain_attention
from finetune_trainer.kernels.attention import segmentwise
from finetune_trainer.kernels.cpu import attention as cpu_attention
from finetune_trainer.packing.segments import Segments
from support.checks import choose, exiting_kernel, kernel_fault
from support.ranks import run_ranks

CPU = torch.device("cpu")
PLAIN = AttentionVariant(head_size=16, value_size=16, group_size=2)
VARIANTS = [{}, {"windowed": True}, {"causal": False}, {"causal": False, "windowed": True}, {"value_size": 8}]


@pytest.mark.parametrize("features", VARIANTS, ids=str)
@pytest.mark.parametrize("kernel", [segmentwise.sdpa, segmentwise.eager])
def test_kernels_agree_with_the_definition(kernel, features, monkeypatch):
    monkeypatch.setattr(cpu_attention, "onednn_is_faster", lambda: False)
    monkeypatch.setattr(segmentwise, "_QUERY_BLOCK", 50)
    monkeypatch.setattr(segmentwise, "_LARGEST_KEPT_MASK", 50 * 50)

    assert kernel_fault(kernel, replace(PLAIN, **features), CPU, torch.float32) is None


@pytest.mark.parametrize("features", [*VARIANTS, {"group_size": 1}], ids=str)
def test_sdpa_agrees_too_on_a_processor_where_it_takes_plain_matmuls(features, monkeypatch):
    monkeypatch.setattr(cpu_attention, "onednn_is_faster", lambda: True)
    monkeypatch.setattr(cpu_attention, "_QUERY_BLOCK", 50)
    monkeypatch.setattr(cpu_attention, "_MAX_SCORES", 2000)
    monkeypatch.setattr(cpu_attention, "_MIN_QUERIES", 33)

    assert kernel_fault(segmentwise.sdpa, replace(PLAIN, **features), CPU, torch.float32) is None


def test_plain_matmuls_hold_few_scores_at_a_time_however_long_the_document():
    q_hqgd, k_hkd = torch.zeros(1, 300, 4, 2), torch.zeros(1, 4096, 2)

    blocks = cpu_attention._blocks(q_hqgd, k_hkd, Segments.of([300], [4096]))

    assert max(weights.nbytes for *_, weights in blocks) < 1.1 * 2**20


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_rounding_alone_passes_the_check(dtype):
    assert kernel_fault(segmentwise.eager, replace(PLAIN, softcap=True, sinks=True), CPU, dtype) is None


def wrong_output(*arguments):
    return plain_attention(*arguments) * 1.1


def wrong_gradient(q, k, v, segments, options):
    return plain_attention(q, (k + k.detach()) / 2, v, segments, options)


def aligned_top_left(q, k, v, segments, options):
    def first_keys(rows):
        pieces = zip(rows.split(segments.key_lengths), segments.query_lengths, strict=True)
        return torch.cat([piece[:count] for piece, count in pieces])

    squares = Segments.of(segments.query_lengths, segments.query_lengths)
    return plain_attention(q, first_keys(k), first_keys(v), squares, options)


def ignoring(**features):
    return lambda q, k, v, segments, options: plain_attention(q, k, v, segments, replace(options, **features))


@pytest.mark.parametrize(
    ("kernel", "features", "complaint"),
    [
        (wrong_output, {}, "the output"),
        (wrong_gradient, {}, "the gradient of keys"),
        (aligned_top_left, {}, "the output"),
        (ignoring(softcap=None), {"softcap": True}, "the output"),
        (ignoring(window_left=8), {"windowed": True}, "the output"),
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
    chosen = choose("sdpa", KernelCheck([PLAIN], CPU, torch.float32), explicit=explicit)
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


def reads_values_as_contiguous(q, k, v, segments, options):
    return plain_attention(q, k, v.as_strided(v.shape, (v.size(1) * v.size(2), v.size(2), 1)), segments, options)


def forgets_keys_beyond_256(q, k, v, segments, options):
    return plain_attention(q, k, v, segments, replace(options, window_left=256))


@pytest.mark.parametrize(
    ("kernel", "settings", "complaint"),
    [
        (reads_values_as_contiguous, {}, "the output"),
        (forgets_keys_beyond_256, {"longest": 700}, "the output"),
        (forgets_keys_beyond_256, {"longest": 700, "context_parallel": 2}, "the output"),
        (plain_attention, {"dropout": True}, "with dropout"),
    ],
)
def test_a_kernel_that_is_wrong_only_on_inputs_like_trainings_is_caught(kernel, settings, complaint):
    assert kernel_fault(segmentwise.sdpa, PLAIN, CPU, torch.float32, **settings) is None
    assert kernel_fault(kernel, PLAIN, CPU, torch.float32, **settings).startswith(complaint)


def test_the_views_that_sdpa_gets_on_a_gpu_are_grouped_attention_without_a_copy():
    q, k, v = (torch.randn(heads, 5, 8, generator=torch.Generator().manual_seed(heads)) for heads in (6, 2, 2))
    attend = torch.nn.functional.scaled_dot_product_attention

    views = segmentwise.with_key_heads_as_batch(q.requires_grad_(), k, v)

    assert views[1].data_ptr() == k.data_ptr()
    torch.testing.assert_close(attend(*views).flatten(0, 1), attend(q[None], k[None], v[None], enable_gqa=True)[0])


def test_an_out_of_memory_error_is_not_taken_for_a_wrong_kernel():
    def exhausted(*_):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    with pytest.raises(torch.OutOfMemoryError):
        kernel_fault(exhausted, PLAIN, CPU, torch.float32)


def test_a_bug_in_the_reference_is_not_taken_for_a_wrong_kernel(monkeypatch):
    monkeypatch.setattr("finetune_trainer.checks.kernel.plain_attention", lambda *_: 1 / 0)

    with pytest.raises(ZeroDivisionError):
        kernel_fault(segmentwise.eager, PLAIN, CPU, torch.float32)


@pytest.mark.slow
def test_a_kernel_that_exits_its_process_fails_the_check_and_leaves_the_trainer_alive():
    check = KernelCheck([PLAIN], CPU, torch.float32)

    choice.run_in_own_process(check, segmentwise.eager)
    with pytest.raises(CheckFailed, match="crashed the process"):
        choice.run_in_own_process(check, exiting_kernel)
