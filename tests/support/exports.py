"""Trains a checkpoint as a job would, and judges its exports with stock transformers and PEFT."""

import json
import warnings
from unittest import mock

import torch
from peft import PeftModel
from safetensors.torch import load_file

from finetune_trainer.packing.documents import next_token_document
from finetune_trainer.training import loop
from support.architectures import language_model, load_stock
from support.runs import TinyJob
from support.stock import random_rows

TOKENS = torch.randint(64, (23,), generator=torch.Generator().manual_seed(0))
TOKENS_HELD_OUT = {"uri": "other-tokens.jsonl", "evalUri": "tokens.jsonl"}
"""The dataset of a `token_job` that evaluates the rows which it would otherwise train."""


def token_job(folder, name, **sections):
    """Two steps on rows of token ids, so that the checkpoint in `folder`/base needs no tokenizer."""
    for seed, file in enumerate(("tokens.jsonl", "other-tokens.jsonl")):
        rows = random_rows([9, 20, 5, 14], seed=seed, vocabulary=64)
        lines = (json.dumps({"input_ids": ids, "labels": labels}) + "\n" for ids, labels in rows)
        (folder / file).write_text("".join(lines))
    training = {"batchSize": 2, "maxSteps": 2, "learningRate": 1e-2, "warmupRatio": 0}
    spec = {"model": {"uri": "base"}, "dataset": {"uri": "tokens.jsonl"}, "training": training}
    return TinyJob.write(folder, name, spec).variant(name, **sections)


def train_for_logits(job, ranks=1):
    """The logits that the trainer's own model gives on TOKENS after its last step."""
    trainers = []

    class KeptTrainer(loop.Trainer):
        def __init__(self, *arguments):
            super().__init__(*arguments)
            trainers.append(self)

    @torch.no_grad()
    def logits():
        (trainer,) = trainers
        micro_batch = trainer.engine.collator.packer.micro_batch([[next_token_document(TOKENS, TOKENS)]], 1)
        root = trainer.engine._accumulator._build.fsdp_root.eval()
        return root(lambda: root.logits(micro_batch.packs[0]))

    with mock.patch.object(loop, "Trainer", KeptTrainer):
        return job.train(ranks, after=logits)[2]


def tensors_in(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(str(file)).items()}


def load_adapter(base, adapter):
    """PEFT only warns when the adapter's file lacks tensors that its settings call for."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys")
        return PeftModel.from_pretrained(base, str(adapter)).get_base_model()


@torch.no_grad()
def logits_of(model):
    return language_model(model).eval()(input_ids=TOKENS[None], use_cache=False).logits[0]


def export_faults(job, trained_logits):
    """How each exported folder differs from the base in its form, or from the trained model in its logits."""
    faults = []
    base = load_stock(job.base)
    # An export that still equals the base must not pass.
    allowed = min(1e-4 * trained_logits.norm(), 0.1 * (logits_of(base) - trained_logits).norm())
    for name in ("model", "merged"):
        folder = job.output / name
        if (folder / "adapter_config.json").exists():
            model = load_adapter(base, folder)
        elif folder.exists():
            model = load_stock(folder)
            faults += [f"{name}/ {fault}" for fault in _differences_in_form(folder, job.base)]
        else:
            continue
        distance = (logits_of(model) - trained_logits).norm()
        if not distance < allowed:
            faults.append(f"{name}/ gives logits that are off by {distance / trained_logits.norm():.1e}")
    return faults


def _differences_in_form(folder, base):
    ours, theirs = ({name: tensor.shape for name, tensor in tensors_in(own).items()} for own in (folder, base))
    faults = [f"differs in the tensor {name}" for name, _ in sorted(set(ours.items()) ^ set(theirs.items()))]
    for file in base.glob("*.json"):
        if (folder / file.name).read_bytes() != file.read_bytes():
            faults.append(f"has another {file.name}")
    return faults
