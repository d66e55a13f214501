"""Each kind of architecture gets the fastest execution mode that is exact, and a wrong one is noticed."""

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForMaskedLM

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.hardware import RuntimeSpec
from finetune_trainer.base.mesh import Mesh
from finetune_trainer.checks import miniature_check
from finetune_trainer.checks.execution_mode import find_execution_mode
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads.head import CAUSAL_LM
from finetune_trainer.model.patches import esm_token_dropout, recurrent_state, rope_length
from finetune_trainer.objectives.masked_lm import masked_document
from support.engines import Case
from support.models import VOCABULARY, save_tiny_model, tiny_model
from support.ranks import run_ranks
from support.stock import assert_matches_stock, random_rows, stock_step

ROWS = random_rows([2, 45, 5, 31, 20])
ONE_PACK = {"microBatchTokens": 128}
MASKED = {"training": {"objective": "masked-lm"}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "packed", "patches"),
    [
        ("qwen3", True, []),
        ("gpt2", True, []),
        ("gemma2", True, []),
        ("gpt_oss", True, []),
        ("granite", True, []),
        ("cohere", True, []),
        ("qwen2_moe", True, []),
        ("phi3", True, [rope_length.NAME]),
        ("nemotron_h", True, [recurrent_state.NAME]),
        ("lfm2", True, [recurrent_state.NAME]),
        ("qwen3_5_text", True, [recurrent_state.NAME]),
        ("llama4_text", False, []),
        ("bloom", False, []),
    ],
)
def test_family_matches_stock(tmp_path, family, packed, patches):
    record = Case(save_tiny_model(tmp_path, family), ROWS, plan=ONE_PACK).train()

    assert (record.runtime.packing, record.runtime.patches) == (packed, patches)
    assert packed or "one example at a time" in record.runtime.notes[0]
    assert_matches_stock(record.result(), stock_step(tiny_model(family), ROWS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "overrides"),
    [("llama4_text", {"attn_temperature_tuning": False}), ("phi3", {}), ("gpt2", {"n_positions": 45})],
    ids=["chunked attention", "longrope", "padding beyond the position table"],
)
def test_context_parallelism_follows_positions_in_the_whole_document(tmp_path, family, overrides):
    record = Case(save_tiny_model(tmp_path, family, **overrides), ROWS, plan={"contextParallel": 2}).train(2)

    assert record.runtime.packing
    assert_matches_stock(record.result(), stock_step(tiny_model(family, **overrides), ROWS))


@pytest.mark.slow
def test_dynamic_rope_does_not_remember_earlier_documents(tmp_path):
    dynamic = {"rope_parameters": {"rope_type": "dynamic", "factor": 4.0}, "max_position_embeddings": 16}
    record = Case(save_tiny_model(tmp_path, **dynamic), ROWS, plan=ONE_PACK).train()

    assert record.runtime.packing
    shortest_first = sorted(ROWS, key=lambda row: len(row[0]))
    assert_matches_stock(record.result(), stock_step(tiny_model(**dynamic), shortest_first))


@pytest.mark.slow
@pytest.mark.parametrize(("family", "patch"), [("nemotron_h", recurrent_state.NAME), ("phi3", rope_length.NAME)])
def test_without_its_patch_a_model_is_found_to_leak_and_is_not_packed(tmp_path, family, patch):
    record = Case(save_tiny_model(tmp_path, family), ROWS, {"runtime": {"disabledPatches": [patch]}}, ONE_PACK).train()

    assert (record.runtime.packing, record.runtime.patches) == (False, [])
    assert_matches_stock(record.result(), stock_step(tiny_model(family), ROWS))


def test_a_threshold_far_beyond_the_checks_documents_is_still_found(tmp_path):
    record = Case(save_tiny_model(tmp_path, "llama4_text", floor_scale=8192), ROWS).train()

    assert not record.runtime.packing


@pytest.mark.parametrize("model_type", ["llama", "gpt_oss"])
def test_the_miniature_of_a_full_size_config_packs(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    architecture = find_architecture(tmp_path, CAUSAL_LM, trust_remote_code=False)

    def find():
        mesh = Mesh.arrange(torch.device("cpu"), shard_size=1, context_size=1)
        mode = find_execution_mode(architecture, RuntimeSpec(), mesh, share_prefixes=True)
        return mode.packer.packing, mode.packer.share_prefixes, mode.notes

    assert run_ranks(1, find) == [(True, True, [])]


def test_logit_scaling_under_an_unknown_name_falls_back_to_the_models_own_logits(tmp_path, monkeypatch):
    monkeypatch.setattr(miniature_check, "_LOGIT_SCALES", ())

    record = Case(save_tiny_model(tmp_path, "granite"), ROWS).train()

    assert "whole logits" in record.runtime.notes[0]
    assert_matches_stock(record.result(), stock_step(tiny_model("granite"), ROWS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("family", "spec", "plan", "reason", "field"),
    [
        ("bloom", {"runtime": {"packing": "always"}}, {}, Reason.MODEL_UNSUPPORTED, "spec.runtime.packing"),
        ("bloom", {"runtime": {"attention": "sdpa"}}, {}, Reason.ATTENTION_UNSUPPORTED, "spec.runtime.attention"),
        ("llama4_text", {}, {"contextParallel": 2}, Reason.MODEL_UNSUPPORTED, "spec.runtime.contextParallel"),
        ("bert", {}, {}, Reason.MODEL_UNSUPPORTED, "spec.training.objective"),
        ("esm", {}, {}, Reason.MODEL_UNSUPPORTED, "spec.training.objective"),
        ("llama", MASKED, {}, Reason.MODEL_UNSUPPORTED, "spec.training.objective"),
    ],
)
def test_what_cannot_be_exact_is_refused(tmp_path, family, spec, plan, reason, field):
    with pytest.raises(JobError) as raised:
        Case(save_tiny_model(tmp_path, family), ROWS, spec, plan).train(plan.get("contextParallel", 1))

    assert (raised.value.reason, raised.value.field) == (reason, field)


@pytest.mark.slow
@pytest.mark.parametrize("context", [1, 2])
def test_masked_lm_matches_stock_with_new_masks_in_each_epoch(tmp_path, context):
    rows = [(ids, ids) for ids, _ in ROWS[1:]]
    spec = {"training": MASKED["training"] | {"epochs": 2, "seed": 5}}
    record = Case(save_tiny_model(tmp_path, "esm"), rows, spec, ONE_PACK | {"contextParallel": context}).train(2)

    assert (record.runtime.packing, record.runtime.patches) == (True, [esm_token_dropout.NAME])
    model = tiny_model("esm")
    for epoch in (0, 1):
        randoms = (np.random.RandomState([5, epoch, index]) for index in range(len(rows)))
        documents = [masked_document(*row, random, 3, VOCABULARY) for row, random in zip(rows, randoms, strict=True)]
        model.load_state_dict(record.weights[epoch], strict=False)
        masked = [(torch.from_numpy(document.tokens), document.targets) for document in documents]
        assert_matches_stock(record.result(epoch + 1), stock_step(model, masked, shift=False))


@pytest.mark.parametrize("is_decoder", [False, True])
@pytest.mark.parametrize("vocabulary", [7, 512])
def test_causality_is_the_models_own_and_not_the_objectives(tmp_path, is_decoder, vocabulary):
    config = tiny_model("bert", is_decoder=is_decoder, mask_token_id=4, vocab_size=vocabulary).config
    rows = random_rows([9, 14], vocabulary=vocabulary)
    AutoModelForMaskedLM.from_config(config).save_pretrained(tmp_path)

    assert run_ranks(1, lambda: Case(tmp_path, rows, MASKED).engine().collator.packer.causal) == [is_decoder]
