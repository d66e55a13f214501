"""`pytest -m gpu`: the real kernels and the real training step, on the cards of this machine."""

from importlib.util import find_spec

import pytest
import torch
from finetune_trainer.kernels.layers.fusing import fuse

from finetune_api.kernels import AttentionNeeds, has_bf16, obstacle
from finetune_trainer.checks.kernel import Use, kernel_fault
from finetune_trainer.checks.kernel_choice import ADAPTERS, DTYPES, architecture_of
from finetune_trainer.kernels.layers.adapted_linear import ADAPTED_LINEAR
from support.engines import Case
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import assert_matches_stock, random_rows, stock_step

pytestmark = pytest.mark.gpu

BACKEND = "cpu:gloo,cuda:nccl"
GPU = torch.device("cuda")
ROWS = random_rows([2, 300, 5, 131, 64])
MODULES = {
    "flash_attention_2": "flash_attn.flash_attn_interface",
    "flash_attention_3": "flash_attn_interface",
    "flash_attention_4": "flash_attn.cute",
}
USES = [
    Use(128, 128, grouped=True),
    Use(64, 64, causal=False),
    Use(128, 128, grouped=True, windowed=True),
    Use(128, 128, softcap=True),
    Use(64, 64, grouped=True, windowed=True, sinks=True),
    Use(192, 128),
]


@pytest.fixture(scope="module")
def architecture():
    assert torch.cuda.device_count(), "these tests need a GPU"
    return run_ranks(1, architecture_of, GPU)[0]


@pytest.fixture(scope="module")
def half(architecture):
    return "bf16" if has_bf16(architecture) else "fp16"


def installed(module):
    return module is None or (find_spec(module.partition(".")[0]) is not None and find_spec(module) is not None)


@pytest.mark.parametrize("name", ADAPTERS)
def test_each_kernel_is_right_wherever_the_table_says_that_it_runs(architecture, half, name):
    def faults():
        if not installed(MODULES.get(name)):
            return {}
        needs = {use: AttentionNeeds(half, use.head_size, False, use.softcap, use.sinks) for use in USES}
        served = [use for use in USES if obstacle(name, architecture, needs[use]) is None]
        return {use: kernel_fault(ADAPTERS[name], use, GPU, DTYPES[half]) for use in served}

    (found,) = run_ranks(1, faults)
    if not found:
        pytest.skip(f"{name} is not installed, or not made for {architecture}")
    assert not any(found.values()), found


def train(folder, precision, attention, context):
    ranks = min(torch.cuda.device_count(), 2)
    if context > ranks:
        pytest.skip("context parallelism needs two GPUs")
    plan = {"vendor": "amd" if torch.version.hip else "nvidia", "precision": precision, "attention": attention}
    return Case(folder, ROWS, plan=plan | {"contextParallel": context, "microBatchTokens": 512}).train(
        ranks, backend=BACKEND
    )


@pytest.mark.parametrize("context", [1, 2])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "mixtral"])
def test_fp32_matches_stock(architecture, tmp_path, family, context):
    record = train(save_tiny_model(tmp_path, family), "fp32", "sdpa", context)

    assert_matches_stock(record.result(), stock_step(tiny_model(family), ROWS))


@pytest.mark.parametrize("context", [1, 2])
@pytest.mark.parametrize("family", ["llama", "mistral", "gemma2", "nemotron_h"])
def test_half_precision_on_the_best_kernel_stays_close_to_stock(half, tmp_path, family, context):
    record = train(save_tiny_model(tmp_path, family), half, "flash_attention_3", context)

    loss, gradients = stock_step(tiny_model(family), ROWS)
    found, expected = (torch.cat([g.flatten() for g in own.values()]) for own in (record.gradients[0], gradients))
    assert record.runtime.packing
    assert record.steps[0].loss == pytest.approx(loss, rel=1e-2)
    assert (found - expected).norm() <= 0.05 * expected.norm()


@pytest.mark.parametrize("precision", ["fp32", "half"])
def test_the_fused_adapter_passes_its_check(half, precision):
    def is_fused():
        layer = ADAPTED_LINEAR.sample()
        fuse(ADAPTED_LINEAR, [layer], GPU, DTYPES[half if precision == "half" else precision])
        return "forward" in vars(layer)

    assert run_ranks(1, is_fused) == [True]
