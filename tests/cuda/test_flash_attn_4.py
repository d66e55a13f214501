"""flash-attn 4 accepts and compiles what the trainer asks of it. Its kernels are never run."""

import os

import pytest
import torch

from finetune_api.assignment import Assignment
from finetune_operator.placement import LocalMachine, plan_local
from finetune_trainer.checks.kernel import AttentionVariant, KernelCheck
from finetune_trainer.checks.kernel_choice import limitation
from finetune_trainer.kernels.attention.varlen import flash_4
from finetune_trainer.launch.node import rank_environment
from support.flash_attn_4 import CUDA, compiled_kernels
from support.ranks import run_ranks
from support.records import FACTS, job_spec

pytestmark = pytest.mark.gpu

LLAMA = AttentionVariant(128, 128, group_size=4)
GPT_OSS = AttentionVariant(64, 64, group_size=8, windowed=True, sinks=True)
VARIANTS = [
    LLAMA,
    GPT_OSS,
    AttentionVariant(64, 64, causal=False),
    AttentionVariant(128, 128, group_size=2, windowed=True, softcap=True),
    AttentionVariant(256, 256, group_size=2, softcap=True),
    AttentionVariant(256, 256, group_size=2, windowed=True),
    AttentionVariant(256, 256, group_size=4),
    AttentionVariant(192, 128),
    AttentionVariant(128, 128, group_size=7),
    AttentionVariant(96, 96),
    AttentionVariant(16, 16, group_size=3),
]


@pytest.fixture
def as_rank_on(monkeypatch, tmp_path):
    """Gives the processes that are forked afterwards a card, a rank's variables and an empty cache."""

    def set_up(capability):
        plan = plan_local(job_spec(), FACTS, LocalMachine(), 1).model_copy(update={"vendor": "nvidia"})
        variables = rank_environment(Assignment(name="job", spec=job_spec()), plan)
        variables |= {"STANDIN_SM": str(capability), "CUTE_DSL_ARCH": f"sm_{capability}a"}
        variables["FLASH_ATTENTION_CUTE_DSL_CACHE_DIR"] = str(tmp_path)
        for name, value in variables.items() - os.environ.items():
            monkeypatch.setenv(name, value)

    return set_up


@pytest.mark.parametrize("capability", [90, 100, 120])
def test_its_interface_accepts_every_variant_that_the_kernel_table_allows(as_rank_on, capability):
    def check_allowed():
        checks = [KernelCheck([variant], CUDA, torch.bfloat16) for variant in VARIANTS]
        allowed = [check for check in checks if not limitation("flash_attention_4", check)]
        for check in allowed:
            check.run(flash_4)
        return [check.variants[0] for check in allowed]

    as_rank_on(capability)

    assert LLAMA in run_ranks(1, check_allowed)[0]


@pytest.mark.parametrize(
    ("capability", "variant"), [(90, GPT_OSS), (100, LLAMA)], ids=["sm_90-gpt-oss", "sm_100-llama"]
)
def test_its_kernels_compile_once_for_all_processes_of_a_node(as_rank_on, capability, variant):
    as_rank_on(capability)

    (first,), (second,) = (run_ranks(1, compiled_kernels, variant) for _ in range(2))

    assert {f"FlashAttentionForwardSm{capability}", f"FlashAttentionBackwardSm{capability}"} <= first
    assert second == set()
