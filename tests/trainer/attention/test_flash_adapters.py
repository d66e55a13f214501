"""The adapters, against stand-ins with the real kernels' parameters. This says nothing about the kernels themselves."""

import inspect
import sys
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch
from torch.nn.attention import varlen as torch_varlen

from finetune_trainer.base.devices import gpu_architecture_of
from finetune_trainer.checks import kernel_choice as choice
from finetune_trainer.checks.kernel import AttentionVariant, KernelCheck, plain_attention
from finetune_trainer.kernels.attention.interface import AttentionOptions
from finetune_trainer.packing.segments import Segments
from support.checks import choose, kernel_fault, plain_attention_in_fp32
from support.ranks import run_ranks

CPU = torch.device("cpu")
PLAIN = AttentionVariant(head_size=16, value_size=16, group_size=2)

# The parameters of `flash_attn_varlen_func` in the releases that the images pin: flash-attention commit 0251105a for
# 2 and 3, and flash-attn-4 4.0.0b27. Those before the slash have no default.
_BOUNDS = "cu_seqlens_q cu_seqlens_k max_seqlen_q max_seqlen_k"
RELEASES = {
    "flash_attention_2": (
        "flash_attn.flash_attn_interface",
        f"q k v {_BOUNDS} / dropout_p softmax_scale causal window_size softcap alibi_slopes deterministic "
        "return_attn_probs block_table",
    ),
    "flash_attention_3": (
        "flash_attn_interface",
        f"q k v {_BOUNDS} / seqused_q seqused_k softmax_scale causal qv q_descale k_descale v_descale window_size "
        "attention_chunk softcap num_splits pack_gqa deterministic sm_margin return_attn_probs",
    ),
    "flash_attention_4": (
        "flash_attn.cute",
        f"q k v / qv {_BOUNDS} min_seqlen_k seqused_q seqused_k gather_kv_indices page_table softmax_scale causal "
        "window_size learnable_sink softcap num_splits pack_gqa deterministic score_mod score_mod_bwd mask_mod "
        "block_sparse_tensors aux_tensors aux_scalars return_lse scheduler_metadata seqlen_k_per_split "
        "disable_scheduler_metadata",
    ),
}


def signature_of(parameters):
    required, optional = (part.split() for part in parameters.split("/"))
    kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
    return inspect.Signature(
        [inspect.Parameter(name, kind) for name in required]
        + [inspect.Parameter(name, kind, default=None) for name in optional]
    )


def attend(q, k, v, bounds, longest, options):
    assert all(tensor.dtype == torch.int32 for tensor in bounds)
    lengths = [tensor.diff().tolist() for tensor in bounds]
    assert list(longest) == [max(own) for own in lengths]
    return plain_attention(q.float(), k.float(), v.float(), Segments.of(*lengths), options)


def install_stand_in(monkeypatch, name):
    module, parameters = RELEASES[name]

    def kernel(*args, **kwargs):
        given = SimpleNamespace(**signature_of(parameters).bind(*args, **kwargs).arguments)
        no_limit = None if name == "flash_attention_4" else -1
        left, right = given.window_size
        assert right == (0 if given.causal and left != no_limit else left)
        assert name == "flash_attention_4" or given.v.size(-1) == given.q.size(-1)
        reach, sinks = None if left == no_limit else left, getattr(given, "learnable_sink", None)
        options = AttentionOptions(given.softmax_scale, given.causal, reach, given.softcap, sinks)
        bounds, longest = (given.cu_seqlens_q, given.cu_seqlens_k), (given.max_seqlen_q, given.max_seqlen_k)
        output = attend(given.q, given.k, given.v, bounds, longest, options)
        return (output, None) if name == "flash_attention_4" else output

    monkeypatch.setitem(sys.modules, module, SimpleNamespace(flash_attn_varlen_func=kernel))


@pytest.mark.parametrize(
    "features",
    [{}, {"windowed": True, "softcap": True}, {"causal": False, "windowed": True}, {"value_size": 8}],
    ids=str,
)
@pytest.mark.parametrize("name", RELEASES)
def test_flash_adapters_say_what_they_mean(monkeypatch, name, features):
    install_stand_in(monkeypatch, name)
    variant = replace(PLAIN, sinks=name == "flash_attention_4", **features)

    assert kernel_fault(choice.ADAPTERS[name], variant, CPU, torch.float32) is None


@pytest.mark.parametrize("features", [{}, {"windowed": True}, {"causal": False}, {"value_size": 8}], ids=str)
def test_the_adapter_for_torchs_varlen_kernel_says_what_it_means(monkeypatch, features):
    signature = inspect.signature(torch_varlen.varlen_attn)

    def kernel(*args, **kwargs):
        given = SimpleNamespace(**signature.bind(*args, **kwargs).arguments)
        assert "enable_gqa" not in signature.parameters or given.enable_gqa
        left, right = given.window_size
        options = AttentionOptions(given.scale, right == 0, None if left == -1 else left)
        return attend(
            given.query, given.key, given.value, (given.cu_seq_q, given.cu_seq_k), (given.max_q, given.max_k), options
        )

    monkeypatch.setattr(torch_varlen, "varlen_attn", kernel)

    assert kernel_fault(choice.ADAPTERS["torch_varlen"], replace(PLAIN, **features), CPU, torch.float32) is None


def choose_on(monkeypatch, architecture, planned):
    monkeypatch.setattr(choice, "gpu_architecture_of", lambda _: architecture)
    return run_ranks(1, choose, planned, KernelCheck([PLAIN], CPU, torch.bfloat16))[0]


def test_a_missing_kernel_gives_way_to_the_next(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", None)
    install_stand_in(monkeypatch, "flash_attention_2")

    chosen = choose_on(monkeypatch, "sm_90", "flash_attention_3")

    assert chosen.name == "flash_attention_2"
    assert "flash_attention_3 failed the start-up check: ModuleNotFoundError" in chosen.notes[0]


def test_mi300_is_not_taken_for_hopper(monkeypatch):
    properties = SimpleNamespace(major=9, minor=4, gcnArchName="gfx942:sramecc+:xnack-")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: properties)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    for name in RELEASES:
        install_stand_in(monkeypatch, name)

    architecture = gpu_architecture_of(torch.device("cuda"))

    assert architecture == "gfx942"
    assert choose_on(monkeypatch, architecture, "flash_attention_3").name == "flash_attention_2"


def test_torchs_varlen_kernel_is_named_when_it_runs_and_leaves_a_note_when_it_fails(monkeypatch):
    monkeypatch.setitem(choice.ADAPTERS, "torch_varlen", plain_attention_in_fp32)
    working = choose_on(monkeypatch, "sm_80", "sdpa")
    monkeypatch.setitem(choice.ADAPTERS, "torch_varlen", lambda *arguments: 2 * plain_attention_in_fp32(*arguments))
    broken = choose_on(monkeypatch, "sm_80", "sdpa")

    assert (working.name, working.notes) == ("torch_varlen", [])
    assert broken.name == "sdpa"
    assert broken.notes[0].startswith("torch_varlen failed the start-up check: the output is off by")


def test_flash_attention_4_is_passed_over_for_a_window_at_head_size_256_on_blackwell(monkeypatch):
    monkeypatch.setattr(choice, "gpu_architecture_of", lambda _: "sm_100")
    checks = (KernelCheck([AttentionVariant(256, 256, windowed=on)], CPU, torch.bfloat16) for on in (False, True))

    assert [choice.limitation("flash_attention_4", check) for check in checks] == [
        None,
        "it does not support a sliding window at head size 256 on sm_100",
    ]
