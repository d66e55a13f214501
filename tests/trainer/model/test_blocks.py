"""Which classes FSDP wraps."""

import pytest
from torch import nn

from finetune_api.errors import JobError
from finetune_trainer.model.blocks import WRAP_VARIABLE, find_blocks
from support.models import tiny_model


def wrapped(model, fsdp_wrap=()):
    return [type(block).__name__ for block in find_blocks(model, fsdp_wrap)]


def test_absent_classes_and_holders_of_tied_weights_are_passed_over():
    model = tiny_model("esm")

    assert {"EsmFoldTriangularSelfAttentionBlock", "EsmEmbeddings"} <= set(model._no_split_modules)
    assert wrapped(model) == ["EsmLayer"] * 2


def test_blocks_come_in_the_order_of_the_model():
    assert wrapped(tiny_model(), ["LlamaMLP", "LlamaAttention"]) == ["LlamaAttention", "LlamaMLP"] * 2


@pytest.mark.parametrize("listed", [None, [], ["Missing"], ["Embedding"]])
def test_the_repeated_block_is_found_when_the_models_list_does_not_name_it(listed):
    model = tiny_model(tie_word_embeddings=False)
    model._no_split_modules = listed

    assert wrapped(model) == ["LlamaDecoderLayer"] * 2


def test_the_spec_wins_over_the_variable_which_wins_over_the_model(monkeypatch, caplog):
    monkeypatch.setenv(WRAP_VARIABLE, " LlamaMLP, Nope ,")

    assert wrapped(tiny_model(), [" LlamaAttention "]) == ["LlamaAttention"] * 2
    assert wrapped(tiny_model()) == ["LlamaMLP"] * 2
    assert "no Nope" in caplog.text


def test_names_that_match_nothing_fail_with_the_classes_that_exist():
    with pytest.raises(JobError, match=r"no Nope.*LlamaDecoderLayer") as raised:
        wrapped(tiny_model(), ["Nope"])

    assert raised.value.field == "spec.runtime.fsdpWrap"


def test_a_model_is_never_silently_sharded_as_one_unit():
    with pytest.raises(JobError, match=r"No repeated block.*Linear"):
        wrapped(nn.Sequential(nn.Linear(2, 2)))
