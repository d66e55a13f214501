"""An export with a sequence head gives the trained scores in stock transformers, PEFT and `pipeline`."""

import json
import re
import string
from unittest import mock

import pytest
import torch
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from peft import AutoPeftModelForSequenceClassification, LoraConfig, get_peft_model
from transformers import AutoModelForSequenceClassification, AutoTokenizer, pipeline

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.checks.export_form import FormCheck
from finetune_trainer.output.export import classifier
from finetune_trainer.packing.documents import scored_document
from finetune_trainer.preparation.records import open_prepared
from finetune_trainer.training import loop
from support.classifiers import save_base, stock_classifier
from support.commands import finetune
from support.exports import tensors_in
from support.labelled import LETTERS, classifier_job, labelled_rows
from support.runs import TinyJob, write_rows
from support.tokenizers import save_tiny_tokenizer

pytestmark = pytest.mark.slow

TEXTS = ["What is the time of the day?<|im_end|>", "yes<|im_end|>\n", "no and no"]
LORA = {"lora": {"rank": 4}, "output": {"merged": True}}


def reward_job(folder, family="llama", config=None, tokenizer=None, **sections):
    save_tiny_tokenizer(save_base(folder / "base", family, **config or {}), **tokenizer or {})
    rows = [{"prompt": f"What is {n} and 1?", "chosen": f"It is {n + 1}.", "rejected": "no " * n} for n in range(1, 9)]
    (folder / "pairs.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    training = {"objective": "reward", "batchSize": 4, "maxSteps": 2, "learningRate": 1e-2, "warmupRatio": 0}
    spec = {"model": {"uri": "base"}, "dataset": {"uri": "pairs.jsonl"}, "training": training}
    return TinyJob.write(folder, "job", spec).variant("job", **sections)


def trained_scores(job, ranks=1, **options):
    """What the trainer's own model gives TEXTS, in one pack, after its last step."""
    documents = list(map(scored_document, AutoTokenizer.from_pretrained(job.base)(TEXTS)["input_ids"]))
    engines = []

    class KeptTrainer(loop.Trainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            engines.append(self.engine)

    def scores():
        micro_batch = engines[0].collator.packer.micro_batch([documents], len(documents))
        return engines[0].infer(lambda forward: forward.sequence_scores()[0], [micro_batch])[0]

    with mock.patch.object(loop, "Trainer", KeptTrainer):
        return job.train(ranks, after=scores, **options)[2]


@torch.no_grad()
def assert_scores(model, folder, expected):
    tokenizer = AutoTokenizer.from_pretrained(folder)
    alone = torch.cat([model(**tokenizer(text, return_tensors="pt")).logits for text in TEXTS])
    padded = model(**tokenizer(TEXTS, padding=True, return_tensors="pt")).logits
    raw = {"function_to_apply": "none"} if model.config.num_labels > 1 else {}
    piped = pipeline("text-classification", model=model, tokenizer=tokenizer)(TEXTS, batch_size=3, top_k=None, **raw)
    by_label = [{own["label"]: own["score"] for own in scores} for scores in piped]
    for found in (alone, padded, torch.tensor([[own[name] for name in sorted(own)] for own in by_label])):
        torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def as_the_card_says(job, folder):
    (code,) = re.findall(r"```python\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)
    names = {}
    exec(code.replace("path/to/this/folder", str(folder)).replace("path/to/the/base/model", str(job.base)), names)
    return names["model"].eval()


@pytest.mark.parametrize(
    ("family", "config", "tokenizer", "ranks", "sections"),
    [
        pytest.param("llama", {"pad_token_id": 2, "tie_word_embeddings": False}, {}, 2, {}, id="pad is the end token"),
        pytest.param(
            "gpt2", {"pad_token_id": None}, {"pad_token": None, "padding_side": "left"}, 1, LORA, id="no pad token"
        ),
        pytest.param("minilm", {}, {}, 1, {}, id="bare encoder"),
        pytest.param("bert", {}, {}, 2, LORA, id="new pooler"),
    ],
)
def test_every_folder_gives_the_trained_scores(tmp_path, family, config, tokenizer, ranks, sections):
    job = reward_job(tmp_path, family, config, tokenizer, **sections)
    expected = trained_scores(job, ranks)

    whole = job.output / ("merged" if sections else "model")
    model, report = AutoModelForSequenceClassification.from_pretrained(whole, output_loading_info=True)
    assert not any(report.values()), report
    assert tensors_in(whole).keys() == model.state_dict().keys()
    assert model.config.architectures == [type(model).__name__]
    assert_scores(model, whole, expected)
    assert all("loadedScore" in check for check in job.record()["exportChecks"].values())
    folder = job.output / "model"
    assert_scores(as_the_card_says(job, folder), folder, expected)
    if sections:
        head = json.loads((folder / "classifier_config.json").read_text()) | {"id2label": {0: "score"}}
        assert_scores(AutoPeftModelForSequenceClassification.from_pretrained(folder, **head), folder, expected)

    assert finetune("export", job.output, "--to", tmp_path / "exported").code == 0
    for name in {file.name for file in folder.iterdir()} - {"README.md"}:
        read = json.loads if name.endswith(".json") else bytes
        assert read((tmp_path / "exported" / name).read_bytes()) == read((folder / name).read_bytes()), name


@pytest.mark.parametrize(("objective", "quantization"), [("reward", "nf4"), ("causal-lm", "nf4"), ("reward", "int8")])
def test_the_card_quantizes_only_the_layers_that_the_job_did(tmp_path, objective, quantization):
    job = reward_job(tmp_path, model={"quantization": quantization}, **LORA)
    if objective == "causal-lm":
        write_rows(tmp_path / "rows.jsonl", 8)
        job = job.variant("job", dataset={"uri": "rows.jsonl"}, training={"objective": objective})
    job.train()

    layers = as_the_card_says(job, job.output / "model").named_modules()

    # The other layers have 48 inputs, which is not a whole block of NF4.
    in_int8 = {f"{name}_proj" for name in ("q", "k", "v", "o", "gate", "up", "down")}
    kind, expected = (Linear4bit, {"down_proj"}) if quantization == "nf4" else (Linear8bitLt, in_int8)
    quantized = {path: own.in_features * own.out_features for path, own in layers if type(own) is kind}
    facts = job.record()["facts"]["model"]
    assert {path.split(".")[-2] for path in quantized} == expected
    assert sum(quantized.values()) == facts["nf4Parameters"] + (quantization == "int8") * facts["int8OnlyParameters"]


def test_a_head_is_kept_by_later_jobs_and_an_adapter_for_text_can_get_one(tmp_path):
    job = reward_job(tmp_path, config={"tie_word_embeddings": False})
    write_rows(tmp_path / "rows.jsonl", 8)
    tuned = job.variant(
        "sft",
        dataset={"uri": "rows.jsonl"},
        training={"objective": "causal-lm"},
        model={"specialTokens": ["<|im_start|>"]},
        lora={"rank": 4},
    )
    tuned.train()
    first = job.variant("first", model={"uri": "sft-output"}, **LORA)
    expected = trained_scores(first)
    assert_scores(as_the_card_says(job, first.output / "model"), first.output / "model", expected)

    for name, parent in {"adapter": "first-output", "whole": "first-output/merged"}.items():
        evaluation = job.variant(name, model={"uri": parent}, training={"maxSteps": 0})
        torch.testing.assert_close(trained_scores(evaluation), expected, rtol=1e-4, atol=1e-4)
    further = job.variant("further", model={"uri": "first-output"}, lora={}, training={"learningRate": 1e-20})
    torch.testing.assert_close(trained_scores(further), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(JobError, match="it has no trained head"):
        job.variant("headless", training={"maxSteps": 0}).planned()


@pytest.mark.parametrize("sections", [{}, LORA], ids=["full", "lora"])
def test_a_classifier_in_several_files_is_exported_with_its_new_labels(tmp_path, sections):
    job = classifier_job(tmp_path, "distilbert", labelled_rows(16), labelled_rows(2, seed=1), **sections)
    earlier = stock_classifier(job.base, 2, id2label={0: "delivery", 1: "other"})
    (job.base / "model.safetensors").unlink()
    earlier.save_pretrained(job.base, max_shard_size="120KB")
    expected = trained_scores(job)

    assert finetune("export", job.output, "--to", tmp_path / "exported").code == 0
    for folder in (job.output / "model", tmp_path / "exported", *job.output.glob("merged")):
        model = as_the_card_says(job, folder)
        assert list(model.config.id2label.values()) == sorted(LETTERS)
        assert model.config.problem_type == "single_label_classification"
        assert_scores(model, folder, expected)


def evaluation_of_a_peft_adapter(folder, family):
    """The adapter also changes the pooler, and stores neither that pooler nor any label."""
    job = reward_job(folder, family, model={"uri": "adapter"}, training={"maxSteps": 0})
    config = LoraConfig(task_type="SEQ_CLS", target_modules=["query", "dense"], init_lora_weights=False)
    model = get_peft_model(stock_classifier(folder / "base", problem_type="regression"), config).eval()
    model.peft_config["default"].init_lora_weights = True
    model.save_pretrained(folder / "adapter")
    return job, model


def test_an_adapter_that_peft_made_keeps_its_scores(tmp_path):
    job, model = evaluation_of_a_peft_adapter(tmp_path, "minilm")
    assert_scores(model, job.base, trained_scores(job, ranks=2))


def test_such_an_adapter_is_refused_if_its_pooler_was_never_saved(tmp_path):
    job, _ = evaluation_of_a_peft_adapter(tmp_path, "bert")
    with pytest.raises(JobError, match=r"bert\.pooler\.dense"):
        job.train()


@pytest.mark.parametrize("as_safetensors", [True, False])
def test_the_head_of_such_an_adapter_is_known_before_any_weight_is_loaded(tmp_path, as_safetensors):
    rows = [{"text": f"Text {number}", "label": number} for number in range(3)]
    job = classifier_job(tmp_path, "llama", rows, [], model={"uri": "adapter"}, dataset={"evalUri": None})
    model = get_peft_model(stock_classifier(job.base, 3), LoraConfig(task_type="SEQ_CLS", target_modules=["q_proj"]))
    model.save_pretrained(tmp_path / "adapter", safe_serialization=as_safetensors)

    evaluation = job.variant("evaluation", training={"maxSteps": 0})
    checked = finetune("check", "-f", evaluation.manifest, "-o", "json")
    labels = open_prepared(evaluation.planned()).labels.names
    assert json.loads(checked.out)["labels"] == labels == ["LABEL_0", "LABEL_1", "LABEL_2"]
    for objective, refusal in {"causal-lm": "with no head for causal-lm", "reward": "its head has the outputs"}.items():
        (tmp_path / "rows.jsonl").write_text(json.dumps({"prompt": "Hi", "chosen": "yes", "rejected": "no"}))
        columns = {"text": "prompt"} if objective == "causal-lm" else None
        other = job.variant(objective, training={"objective": objective, "maxSteps": 0}, dataset={"columns": columns})
        assert refusal in finetune("check", "-f", other.manifest).err
        with pytest.raises(JobError, match=refusal):
            other.planned()


def test_an_adapters_tokenizer_loads_although_the_base_names_no_class_for_it(tmp_path):
    """BERT, RoBERTa and GPT-2 are published so. transformers then takes the class from config.json."""
    job = classifier_job(tmp_path, "bert", labelled_rows(8), labelled_rows(2, seed=1), lora={"rank": 4})
    (job.base / "tokenizer.json").unlink()
    (job.base / "tokenizer_config.json").write_text("{}")
    pieces = [prefix + letter for prefix in ("", "##") for letter in string.ascii_lowercase + string.digits]
    (job.base / "vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *pieces]))
    expected = trained_scores(job)

    assert_scores(as_the_card_says(job, job.output / "model"), job.output / "model", expected)


def without_the_pad_token(monkeypatch):
    write = classifier.with_value
    monkeypatch.setattr(classifier, "with_value", lambda c, path, v: c if "pad_token_id" in path else write(c, path, v))


def padding_on_the_left(monkeypatch):
    pad = classifier.with_padding
    monkeypatch.setattr(classifier, "with_padding", lambda files, token, side: pad(files, token, side="right"))


@pytest.mark.parametrize(
    ("plant", "early", "late", "precision"),
    [
        (without_the_pad_token, "does not state .* the pad token", "differ from the trainer's", "fp32"),
        (without_the_pad_token, "does not state .* the pad token", "differ from the trainer's", "bf16"),
        (padding_on_the_left, "pads on the left", "in a batch that its tokenizer pads", "bf16"),
    ],
)
def test_the_export_check_finds_wrong_padding(tmp_path, monkeypatch, plant, early, late, precision):
    job = reward_job(tmp_path, "gpt2", {"pad_token_id": None}, {"padding_side": "left"})
    plant(monkeypatch)
    with pytest.raises(JobError, match=f"{early}.*No step was taken"):
        job.train(plan={"precision": precision})

    # The scores alone show it too.
    monkeypatch.setattr(FormCheck, "compare_with_base", lambda *_, **__: None)
    monkeypatch.setattr(FormCheck, "compare_special_tokens", lambda *_: None)
    with pytest.raises(JobError, match=late) as raised:
        job.train(plan={"precision": precision})
    assert raised.value.reason == Reason.EXPORT_CHECK_FAILED
