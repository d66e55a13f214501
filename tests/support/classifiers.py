"""Tiny bases for sequence heads, and the losses on their scores in a plain loop on stock transformers and PEFT."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModel, AutoModelForMaskedLM, AutoModelForSequenceClassification

from support.models import CONTEXT, VOCABULARY, tiny_model

_COMMON = {"vocab_size": VOCABULARY, "initializer_range": 0.1, "pad_token_id": 0, "max_position_embeddings": CONTEXT}
_SIZES = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
_BERT = _SIZES | {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
_DISTILBERT = {"dim": 64, "hidden_dim": 64, "n_layers": 2, "n_heads": 2}
_MODERNBERT = _SIZES | {"local_attention": 8, "global_attn_every_n_layers": 2}
_MODERNBERT |= {"bos_token_id": 1, "cls_token_id": 1, "eos_token_id": 2, "sep_token_id": 2}

ENCODERS = {
    "bert": ("bert", AutoModelForMaskedLM, _BERT),
    "minilm": ("bert", AutoModel, _BERT),  # A bare backbone, with a pooler and without the prefix in its names.
    "roberta": ("roberta", AutoModelForMaskedLM, _BERT | {"pad_token_id": 1}),
    "distilbert": (
        "distilbert",
        AutoModelForMaskedLM,
        _DISTILBERT | {"dropout": 0.0, "attention_dropout": 0.0, "seq_classif_dropout": 0.0},
    ),
    "modernbert": ("modernbert", AutoModelForMaskedLM, _MODERNBERT | {"classifier_pooling": "cls"}),
    "modernbert-mean": ("modernbert", AutoModelForMaskedLM, _MODERNBERT | {"classifier_pooling": "mean"}),
}
HEAD_NAMES = ("score", "classifier", "pre_classifier", "head", "pooler")


def save_base(folder, family, **overrides):
    """A pretrained model as it is published, without a sequence head."""
    if family not in ENCODERS:
        tiny_model(family, **overrides).save_pretrained(folder)
        return folder
    kind, auto_class, settings = ENCODERS[family]
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        auto_class.from_config(AutoConfig.for_model(kind, **_COMMON | settings | overrides)).save_pretrained(folder)
    return folder


def stock_classifier(folder, outputs=1, **settings):
    options = {"num_labels": outputs, "attn_implementation": "eager", "dtype": torch.float32} | settings
    return AutoModelForSequenceClassification.from_pretrained(folder, **options).eval()


def stock_at(folder, weights, outputs=1, lora=None):
    """Stock's classifier, or PEFT's, with the trainer's trained `weights`. Also returns its own under those names."""
    model = stock_classifier(folder, outputs)
    if lora:
        saved = [path for path, _ in model.named_modules() if path.rpartition(".")[2] in HEAD_NAMES]
        config = LoraConfig(
            task_type="SEQ_CLS",
            r=lora["rank"],
            lora_alpha=lora["alpha"],
            target_modules="all-linear",
            modules_to_save=saved,
        )
        model = get_peft_model(model, config).eval()
    named = model.named_parameters()
    trained = {name.replace(".modules_to_save.default", ""): own for name, own in named if own.requires_grad}
    assert trained.keys() == weights.keys(), sorted(trained.keys() ^ weights.keys())
    for name, weight in trained.items():
        weight.data.copy_(weights[name])
    return model, trained


def stock_scores(model, sequences):
    return torch.cat([model(input_ids=torch.tensor([ids])).logits.float() for ids in sequences])


def stock_reward(model, pairs):
    """The loss, and the accuracy and margin."""
    chosen, rejected = (stock_scores(model, [pair[side][0] for pair in pairs])[:, 0] for side in (0, 1))
    metrics = {"accuracy": (chosen > rejected).float().mean().item(), "margin": (chosen - rejected).mean().item()}
    return -torch.sigmoid(chosen - rejected).log().mean(), metrics


def loss_and_gradients(loss, trained):
    loss.backward()
    return loss.item(), {name: torch.zeros_like(own) if own.grad is None else own.grad for name, own in trained.items()}
