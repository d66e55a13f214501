"""NemotronH's remote code is used only on request, gets its flash flag, and trains one document at a time."""

import shutil

import pytest
import torch
from transformers import dynamic_module_utils

from finetune_api.errors import JobError
from finetune_trainer.checks import startup
from finetune_trainer.checks.execution_mode import ExecutionMode
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.model.patches import nemotron_flash
from support import remote_nemotron
from support.engines import Case
from support.models import tiny_model
from support.ranks import run_ranks
from support.stock import assert_matches_stock, stock_step

TRUSTED = {"model": {"trustRemoteCode": True}}
AUTO_MAP = {"AutoConfig": "modeling.RemoteConfig", "AutoModelForCausalLM": "modeling.NemotronHForCausalLM"}
# Tokens go to the expert of their remainder by 3: each row reaches another, and none reaches the last.
ROWS = [([3, 6, 9, 12], [-100, 6, 9, 12]), ([4, 7, 10], [-100, 7, 10])]


@pytest.fixture(autouse=True)
def own_module_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))


def save_with_code(model, folder):
    model.config.auto_map = AUTO_MAP
    model.save_pretrained(folder)
    shutil.copy(remote_nemotron.__file__, folder / "modeling.py")
    return folder


@pytest.fixture
def model():
    torch.manual_seed(0)
    return remote_nemotron.NemotronHForCausalLM(remote_nemotron.RemoteConfig(initializer_range=0.2))


@pytest.fixture
def folder(model, tmp_path):
    return save_with_code(model, tmp_path / "remote")


def test_the_support_error_appears_without_the_patch_and_is_gone_with_it(folder):
    def load_with_flash_before_and_after():
        model_class, errors = find_architecture(folder, CAUSAL_LM, trust_remote_code=True).model_class, []
        for _ in range(2):
            try:
                model_class.from_pretrained(folder, attn_implementation="flash_attention_2")
                errors.append("")
            except (ValueError, ImportError) as error:  # The second is for the package, where there is no GPU.
                errors.append(str(error))
            assert nemotron_flash.apply(model_class)
        return errors, model_class._supports_flash_attn_2

    (((before, after), old_flag),) = run_ranks(1, load_with_flash_before_and_after)

    assert "does not support Flash Attention" in before
    assert "does not support Flash Attention" not in after
    assert old_flag
    assert not remote_nemotron.NemotronHPreTrainedModel._supports_flash_attn, "a class of the same name was patched"


def test_the_native_class_is_the_default(tmp_path):
    folder = save_with_code(tiny_model("nemotron_h"), tmp_path / "native")

    architecture = find_architecture(folder, CAUSAL_LM, trust_remote_code=False)

    assert architecture.model_class.__module__.startswith("transformers.models.nemotron_h")


def test_it_trains_exactly_and_idle_experts_hang_no_rank(model, folder):
    record = Case(folder, ROWS, TRUSTED).train(2)

    runtime = record.runtime
    assert (runtime.attention, runtime.packing, runtime.patches) == ("eager", False, [nemotron_flash.NAME])
    assert_matches_stock(record.result(), stock_step(model, ROWS))


@pytest.mark.slow
def test_an_idle_expert_is_updated_alike_in_every_layout(folder):
    spec = TRUSTED | {"training": {"weightDecay": 1.0}, "runtime": {"disabledPatches": [nemotron_flash.NAME]}}
    one, two = (Case(folder, ROWS, spec).train(ranks) for ranks in (1, 2))

    assert one.runtime.patches == []
    torch.testing.assert_close(one.final["layers.0.experts.2.weight"], two.final["layers.0.experts.2.weight"])


@pytest.mark.slow
def test_in_bf16_an_idle_expert_does_not_break_a_reduction_that_is_put_off(model, folder):
    rows = [*ROWS, *ROWS[::-1], ([5, 8, 11], [-100, 8, 11])]  # The last expert is first reached in the last round.

    record = Case(folder, rows, TRUSTED, {"precision": "bf16", "keepGathered": True}).train(2)

    _, expected = stock_step(model, rows)
    for name, gradient in record.gradients[0].items():
        assert (gradient - expected[name]).norm() <= 0.05 * expected[name].norm(), name


def test_context_parallelism_is_refused(folder):
    with pytest.raises(JobError, match="Context parallelism is not exact"):
        Case(folder, ROWS, TRUSTED, {"contextParallel": 2}).train(2)


@pytest.mark.parametrize(("installed", "expected"), [(True, "flash_attention_2"), (False, "eager")])
def test_on_a_gpu_it_gets_stock_flash_attention_where_that_is_installed(folder, monkeypatch, installed, expected):
    monkeypatch.setattr(startup, "is_flash_attn_2_available", lambda: installed)

    def choose():
        architecture = find_architecture(folder, CAUSAL_LM, trust_remote_code=True)
        nemotron_flash.apply(architecture.model_class)
        return startup.stock_attention(architecture, ExecutionMode("eager", None, None), "auto", half_on_gpu=True)

    assert run_ranks(1, choose) == [expected]
