"""Each rank reads only its shard, and gets the weights that the files hold."""

import os

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import core_model_loading

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.model.assembly import build_model
from finetune_trainer.model.loading import one_tensor_at_a_time
from finetune_trainer.training import engine
from support.engines import Case, whole
from support.models import save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import assert_matches_stock, random_rows, stock_step

ROWS = random_rows([9, 14])


def edit_weights(folder, edit):
    weights = load_file(folder / "model.safetensors")
    edit(weights)
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    return folder


def test_no_rank_reads_the_whole_model_even_where_names_are_converted(tmp_path, monkeypatch):
    case, read = Case(save_tiny_model(tmp_path, "mixtral"), ROWS), []
    shard_tensor = core_model_loading.DtensorShardOperation.shard_tensor

    def counted(*args, **kwargs):
        piece = shard_tensor(*args, **kwargs)
        read.append(0 if piece is None else piece.numel())
        return piece

    def load():
        weights = {name: whole(weight) for name, weight in case.engine().model.named_parameters()}
        return weights, sum(read)

    def forget_the_miniature(*arguments):
        read.clear()
        return build_model(*arguments)

    monkeypatch.setattr(engine, "build_model", forget_the_miniature)
    monkeypatch.setattr(core_model_loading.DtensorShardOperation, "shard_tensor", counted)
    model = tiny_model("mixtral")
    for weights, values_read in run_ranks(2, load):
        assert values_read == model.num_parameters() / 2
        torch.testing.assert_close(weights, dict(model.named_parameters()), rtol=0, atol=0)


@pytest.mark.slow
def test_a_projection_that_the_files_hold_fused_is_split_before_it_is_sharded(tmp_path):
    settings = {"head_dim": 16, "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
    case = Case(save_tiny_model(tmp_path, "sarvam_moe", **settings), ROWS)

    assert any("query_key_value" in name for name in load_file(tmp_path / "model.safetensors"))
    loaded, stock = case.train(2).weights[0], dict(tiny_model("sarvam_moe", **settings).named_parameters())
    torch.testing.assert_close(loaded, stock, rtol=0, atol=0)


@pytest.mark.slow
def test_the_same_parameters_are_trained_in_every_layout(tmp_path):
    # Marian builds its position table frozen, and stock's loader thaws it.
    small = {"decoder_layers": 1, "decoder_ffn_dim": 16, "decoder_attention_heads": 3, "decoder_vocab_size": 512}
    case = Case(save_tiny_model(tmp_path, "marian", **small), ROWS)

    assert case.train(1).weights[0].keys() == case.train(2).weights[0].keys()


@pytest.mark.slow
def test_a_model_whose_initialiser_cannot_take_shards_loads(tmp_path):
    record = Case(save_tiny_model(tmp_path, "rwkv"), ROWS).train(2)

    torch.testing.assert_close(record.weights[0], dict(tiny_model("rwkv").named_parameters()), rtol=0, atol=0)


@pytest.mark.slow
def test_a_tie_survives_files_that_hold_both_copies(tmp_path):
    def add_head(weights):
        weights["lm_head.weight"] = weights["model.embed_tokens.weight"].clone()

    record = Case(edit_weights(save_tiny_model(tmp_path), add_head), ROWS).train(2)

    assert "lm_head.weight" not in record.final
    assert_matches_stock(record.result(), stock_step(tiny_model(), ROWS))


@pytest.mark.slow
def test_nested_blocks_can_be_sharded_and_checkpointed(tmp_path):
    spec = {"runtime": {"fsdpWrap": ["LlamaMLP", "LlamaDecoderLayer"]}}
    record = Case(save_tiny_model(tmp_path), ROWS, spec, {"activationCheckpointing": True}).train(2)

    assert_matches_stock(record.result(), stock_step(tiny_model(), ROWS))


def test_a_weight_that_the_files_lack_is_named_instead_of_starting_at_random(tmp_path):
    folder = edit_weights(save_tiny_model(tmp_path), lambda weights: weights.pop("model.norm.weight"))

    with pytest.raises(JobError, match=r"model\.norm\.weight"):
        Case(folder, ROWS).train()


def test_a_rank_planned_for_gpus_that_finds_none_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)

    with pytest.raises(JobError) as raised:
        Case(tmp_path, ROWS, plan={"vendor": "nvidia"}).train()

    assert raised.value.reason == Reason.GPU_NOT_FOUND


@pytest.mark.parametrize("before", [None, "0", "1"])
def test_serial_loading_restores_the_users_variable(monkeypatch, before):
    variable = "HF_DEACTIVATE_ASYNC_LOAD"
    monkeypatch.delenv(variable, raising=False)
    if before is not None:
        monkeypatch.setenv(variable, before)

    with one_tensor_at_a_time():
        assert os.environ[variable] == "1"

    assert os.environ.get(variable) == before
