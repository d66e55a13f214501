"""A release of transformers or PEFT that renames a function which the trainer overrides must not go unnoticed."""

import pytest
import torch
from peft import LoraConfig, get_peft_model
from peft.tuners.lora import LoraModel
from transformers import LlamaForCausalLM, PreTrainedModel, modeling_utils

from finetune_trainer.model.overrides import OverrideIgnored, overridden, with_override
from finetune_trainer.model.patches.peft_imports import adapting_without_bitsandbytes
from support.models import save_tiny_model, tiny_model

HOOK = "_load_pretrained_model"


def test_stacked_overrides_all_run_and_leave_a_model_of_the_stock_class(tmp_path):
    seen = []

    def recorded(name):
        def replacement(model, *arguments, **options):
            seen.append((name, type(model)))
            return getattr(LlamaForCausalLM, name)(model, *arguments, **options)

        return replacement

    model_class = with_override(with_override(LlamaForCausalLM, "__init__", recorded("__init__")), HOOK, recorded(HOOK))

    assert type(model_class.from_pretrained(save_tiny_model(tmp_path))) is LlamaForCausalLM
    assert seen == [("__init__", LlamaForCausalLM), (HOOK, LlamaForCausalLM)]


def test_a_renamed_hook_is_named_before_anything_is_loaded(monkeypatch):
    monkeypatch.delattr(PreTrainedModel, HOOK)

    with pytest.raises(OverrideIgnored, match=f"LlamaForCausalLM.{HOOK}, which does not exist"):
        with_override(LlamaForCausalLM, HOOK, print)


def test_a_hook_that_keeps_its_name_but_is_no_longer_called_fails_the_load(tmp_path, monkeypatch):
    monkeypatch.setattr(PreTrainedModel, "_deprecated_hook", print, raising=False)

    with pytest.raises(OverrideIgnored, match="_deprecated_hook, which was never called"):
        with_override(LlamaForCausalLM, "_deprecated_hook", print).from_pretrained(save_tiny_model(tmp_path))


def test_a_function_that_is_not_called_is_named_and_put_back():
    original = modeling_utils.caching_allocator_warmup

    with (
        pytest.raises(OverrideIgnored, match="caching_allocator_warmup, which was never called"),
        overridden(modeling_utils, "caching_allocator_warmup", print),
    ):
        pass

    assert modeling_utils.caching_allocator_warmup is original


def test_peft_must_ask_whether_bitsandbytes_is_there(monkeypatch):
    monkeypatch.setattr(LoraModel, "_create_new_module", staticmethod(lambda *_, **__: torch.nn.Identity()))
    model = tiny_model()

    with pytest.raises(OverrideIgnored, match=r"is_bnb\w*_available, which was never"), adapting_without_bitsandbytes():
        get_peft_model(model, LoraConfig(target_modules=["q_proj"]))
