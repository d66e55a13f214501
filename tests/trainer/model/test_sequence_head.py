"""Where a sequence head's weights come from, which token it reads, and that the start-up check covers it."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.data.prepared import Labels
from finetune_trainer.data.sources.model_classifier import ClassifierConfig
from finetune_trainer.data.sources.model_config import ModelConfig
from finetune_trainer.data.sources.model_support import check_trainable
from finetune_trainer.model.architecture import find_architecture
from finetune_trainer.model.heads import sequence
from finetune_trainer.model.heads.head import SEQUENCE_SCORES
from finetune_trainer.model.heads.padding import choose_pad_token
from finetune_trainer.model.heads.starting_values import starting_head
from support.classifiers import save_base, stock_classifier
from support.data import DataJob, save_model_stub
from support.engines import Case
from support.pairs import random_pairs
from support.tokenizers import save_tiny_tokenizer

PAIRS = random_pairs([(12, 4, 7), (20, 9, 1)])
REWARD = {"training": {"objective": "reward"}}


@pytest.mark.slow
def test_a_new_head_follows_from_the_seed_alone(tmp_path):
    save_base(tmp_path, "distilbert")

    def head(ranks=1, seed=0, **spec):
        training = REWARD["training"] | {"seed": seed}
        weights = Case(tmp_path, PAIRS, spec | {"training": training}).train(ranks).weights[0]
        return {name.removeprefix("base_model.model."): own for name, own in weights.items() if "classifier" in name}

    first = head()
    torch.testing.assert_close(head(ranks=2, lora={"rank": 2}), first, rtol=0, atol=0)
    assert not torch.equal(head(seed=1)["classifier.weight"], first["classifier.weight"])


def test_only_the_head_may_be_missing(tmp_path):
    tensors = load_file(save_base(tmp_path, "llama") / "model.safetensors")
    del tensors["model.norm.weight"]
    save_file(tensors, tmp_path / "model.safetensors", {"format": "pt"})

    with pytest.raises(JobError, match=r"lack 1 of LlamaForSequenceClassification's weights, such as model\.norm"):
        Case(tmp_path, PAIRS, REWARD).train()


def labelled(names, multi_label=False):
    return ClassifierConfig.of_job(Labels(names=names, multi_label=multi_label))


def started(folder, names):
    classifier = labelled(names)
    architecture = find_architecture(folder, SEQUENCE_SCORES, trust_remote_code=False, classifier=classifier)
    model = architecture.empty_with_towers()
    head = starting_head(model, classifier, folder, None, seed=0)
    return head.values[model.classifier, "weight"], head.values[model.bert.pooler.dense, "weight"], head.notes


def test_the_rows_of_an_earlier_head_are_kept_only_under_their_own_names(tmp_path):
    base = save_base(tmp_path / "base", "bert")
    earlier = stock_classifier(base, 3, id2label={0: "yes", 1: "no", 2: "LABEL_2"})
    earlier.save_pretrained(tmp_path / "earlier")
    rows = earlier.classifier.weight.detach()

    weight, pooler, notes = started(tmp_path / "earlier", ["2", "no", "yes"])
    assert torch.equal(weight, rows.flip(0))
    assert torch.equal(pooler, earlier.bert.pooler.dense.weight)
    assert not notes

    weight, _, notes = started(tmp_path / "earlier", ["maybe", "never", "yes"])
    assert torch.equal(weight[2], rows[0])
    assert torch.equal(weight[:2], started(base, ["maybe", "never", "yes"])[0][:2])
    assert notes == ["The model's head was trained for other labels: 1 of its 3 outputs are kept, and 2 are new."]


@pytest.mark.parametrize(
    ("earlier", "words"),
    [
        (None, "no trained head"),
        (labelled(["a", "c"]), r"has the outputs \['a', 'c'\]"),
        (labelled(["a", "b", "c"]), "has the outputs"),
        (labelled(["a", "b"], multi_label=True), "trained for multi_label"),
    ],
)
def test_only_a_head_with_the_same_outputs_can_be_evaluated(earlier, words):
    labelled(["a", "b"]).require_trained_in(labelled(["b", "a"]))
    with pytest.raises(JobError, match=words):
        labelled(["a", "b"]).require_trained_in(earlier)


@pytest.mark.parametrize(
    ("config", "words"),
    [({"model_type": "granite"}, "no sequence-classification class"), ({"model_type": "bart"}, "encoder-decoder")],
)
def test_a_model_whose_result_could_not_be_loaded_is_refused_from_its_config(tmp_path, config, words):
    (tmp_path / "config.json").write_text(json.dumps(config | {"is_encoder_decoder": config["model_type"] == "bart"}))
    with pytest.raises(JobError, match=words):
        check_trainable(ModelConfig(UPath(tmp_path)), SEQUENCE_SCORES.task, trust_code=False)


@pytest.mark.parametrize(
    ("in_config", "tokenizer", "in_full", "in_adapter"),
    [
        (2, {"pad_token": "<|endoftext|>"}, 2, 2),  # An adapter is loaded with its base's config.
        (None, {"pad_token": "<|endoftext|>"}, 0, 0),
        (-1, {"extra_tokens": ["<|reserved_0|>"]}, 5, 5),
        (100, {"pad_token": None, "unk_token": "<unk>", "extra_tokens": ["<unk>"]}, 5, 5),
        (None, {"pad_token": None}, 2, 3),
    ],
)
def test_the_pad_token_is_the_models_own_or_else_one_that_ends_no_text(
    tmp_path, in_config, tokenizer, in_full, in_adapter
):
    config = {"model_type": "llama", "vocab_size": 512, "eos_token_id": 2, "pad_token_id": in_config}
    (save_tiny_tokenizer(tmp_path, **tokenizer) / "config.json").write_text(json.dumps(config))

    assert choose_pad_token(tmp_path, tmp_path, for_adapter=False, trust_code=False) == in_full
    assert choose_pad_token(tmp_path, tmp_path, for_adapter=True, trust_code=False) == in_adapter


def test_a_classifier_is_not_taken_for_a_language_model(tmp_path):
    job = DataJob(tmp_path)
    save_model_stub(job.model, architectures=["LlamaForSequenceClassification"])
    assert "a classifier or a reward model, with no head for causal-lm" in job.refusal([{"text": "Hello"}]).message


def read_the_wrong_position(monkeypatch, dtype):
    """Plants the fault only in packs of several documents and in one precision, which is the hardest to find."""
    pooled = sequence._pooled

    def shifted(pack, positions, hidden):
        if len(positions) > 1 and hidden.dtype == dtype:
            positions = [abs(own - 1) for own in positions]
        return pooled(pack, positions, hidden)

    monkeypatch.setattr(sequence, "_pooled", shifted)


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_wrong_position_in_fp32_turns_packing_off(tmp_path, monkeypatch, family):
    read_the_wrong_position(monkeypatch, torch.float32)
    runtime = Case(save_base(tmp_path, family), PAIRS, REWARD).train().runtime

    assert not runtime.packing
    assert runtime.notes[0].startswith("Training one example at a time: in a pack, ")


@pytest.mark.slow
@pytest.mark.parametrize("family", ["llama", "bert"])
def test_a_wrong_position_in_bf16_fails_the_job(tmp_path, monkeypatch, family):
    case = Case(save_base(tmp_path, family), PAIRS, REWARD, {"precision": "bf16"}, may_be_unchecked=True)
    assert case.train().runtime.packing

    read_the_wrong_position(monkeypatch, torch.bfloat16)
    with pytest.raises(JobError, match="miniature in bf16 differs") as raised:
        case.train()
    assert raised.value.reason == Reason.KERNEL_CHECK_FAILED
