"""Engines on prepared rows, with no files but the model's."""

from dataclasses import dataclass, field
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from transformers.conversion_mapping import get_checkpoint_conversion_mapping
from upath import UPath

from finetune_api.assignment import Assignment
from finetune_api.plan import Plan
from finetune_api.spec.job import FineTuneJobSpec
from finetune_trainer.data.examples import Examples
from finetune_trainer.data.prepared import Prepared
from finetune_trainer.data.sources.model_identity import KnownModel
from finetune_trainer.kernels.layers.compiled import TokenwiseKernel
from finetune_trainer.model.parameters import gathered, local_shard
from finetune_trainer.model.transforms import fusing
from finetune_trainer.training.scoring_passes import score_missing
from finetune_trainer.training.trainer import Trainer
from support.ranks import run_ranks
from support.records import FACTS

# transformers builds this table on first use. Built here, it is not built again in every forked rank.
get_checkpoint_conversion_mapping("llama")


@dataclass
class Case:
    """`spec` and `plan` are laid over a job that takes all rows in one unclipped step, in file order."""

    model_dir: Path
    rows: list
    spec: dict = field(default_factory=dict)
    plan: dict = field(default_factory=dict)
    eval_rows: list | None = None
    new_token_ids: list = field(default_factory=list)
    may_be_unchecked: bool = False
    adapters: dict = field(default_factory=dict)
    """Values for LoRA's weights, by name."""

    def engine(self):
        return self.trainer().engine

    def trainer(self):
        """Call on a rank."""
        ranks = dist.get_world_size()
        training = {"shuffle": False, "maxGradNorm": 0, "warmupRatio": 0, "learningRate": 1e-2}
        sections = {
            "model": {"uri": "model"},
            "dataset": {"uri": "rows"},
            "output": {"uri": "out"},
            "training": training,
        }
        spec = self.spec | {name: section | self.spec.get(name, {}) for name, section in sections.items()}
        plan = {"vendor": "cpu", "attention": "sdpa", "precision": "fp32", "nodes": 1, "processesPerNode": ranks}
        plan |= {"contextParallel": 1, "shardSize": ranks, "microBatchTokens": 64, "activationCheckpointing": False}
        assignment = Assignment(
            name="case", spec=FineTuneJobSpec.model_validate(spec), plan=Plan.model_validate(plan | self.plan)
        )
        prepared = Prepared(
            model_dir=self.model_dir,
            config_dir=self.model_dir,
            base_uri="model",
            tokenizer_dir=None,
            stop_token_ids=[],
            new_token_ids=self.new_token_ids,
            facts=FACTS,  # Read only to balance packs and count operations.
            data_hash="",
            base=KnownModel(UPath(self.model_dir), files={}),
            model_commit=None,
            train=_examples(self.rows),
            eval=self.eval_rows and _examples(self.eval_rows),
        )
        trainer = Trainer(assignment, prepared)
        engine = trainer.engine
        assert self.may_be_unchecked or step_was_checked(engine.runtime), engine.runtime.notes
        for scoring in engine.objective.scoring_passes():
            list(score_missing(scoring, trainer))
        with torch.no_grad():
            for name, value in self.adapters.items():
                weight = engine.model.get_parameter(name)
                weight.copy_(local_shard(value.to(engine.device), getattr(weight, "device_mesh", None)))
        return trainer

    def train(self, ranks=1, **options):
        return run_ranks(ranks, self.record, **options)[0]

    def record(self):
        return record_steps(self.trainer(), evaluates=bool(self.eval_rows))


def record_steps(trainer, evaluates=False):
    """Run every step on this rank, and keep the whole weights and gradients that each one saw."""
    engine = trainer.engine
    record = Record(engine.runtime)

    def keep(*_):
        trainable = [(name, weight) for name, weight in engine.model.named_parameters() if weight.requires_grad]
        record.weights.append({name: whole(weight) for name, weight in trainable})
        record.gradients.append(
            {name: whole(torch.zeros_like(w) if w.grad is None else w.grad) for name, w in trainable}
        )

    engine.optimizer.register_step_pre_hook(keep)
    for step in range(1, trainer.source.total_steps + 1):
        if evaluates:
            record.evaluations.append(trainer.evaluate(step - 1))
        record.steps.append(trainer.step(step))
    record.final = {name: whole(weight) for name, weight in engine.model.named_parameters()}
    return record


@dataclass
class Record:
    runtime: object
    steps: list = field(default_factory=list)
    weights: list = field(default_factory=list)
    gradients: list = field(default_factory=list)
    evaluations: list = field(default_factory=list)
    """Before each step."""
    final: dict = field(default_factory=dict)

    @property
    def eval_losses(self):
        return [evaluation.loss for evaluation in self.evaluations]

    def result(self, step=1):
        return self.steps[step - 1].loss, self.gradients[step - 1]


def step_was_checked(runtime):
    return not any(note.startswith(("No step", "Unchecked")) for note in runtime.notes)


def use_gpu_fusions(monkeypatch, compiled=False):
    """Gives a job on the CPU the fused layers of a GPU, by default as plain functions, which saves compiling them."""
    monkeypatch.setattr(fusing, "fusions_for", lambda *_: fusing.GPU_FUSIONS)
    if not compiled:
        monkeypatch.setattr(TokenwiseKernel, "launch", lambda kernel, *arguments: kernel.function(*arguments))


def whole(tensor):
    return gathered(tensor).to("cpu", copy=True)


def _examples(rows):
    """A row is (input_ids, labels), or a list of such sequences."""
    examples = [row if isinstance(row, list) else [row] for row in rows]
    lengths = np.array([[len(ids) for ids, _ in example] for example in examples])
    ids, labels = (np.concatenate([sequence[part] for example in examples for sequence in example]) for part in (0, 1))
    return Examples(ids, labels, np.cumsum(lengths).reshape(lengths.shape) - lengths, lengths)
