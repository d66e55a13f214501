"""Compares a step's forward and backward passes on a miniature with stock transformers and PEFT.

The step uses the job's own loader, transforms, attention kernel, objective and gradient accumulation, on its device and
over all its ranks. Each gradient's error is relative to its own norm, and the tolerance is fixed. The rounding error of
stock transformers never widens that tolerance. It only decides whether a gradient that misses the tolerance counts as
wrong or is reported as unchecked.
"""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch

from finetune_trainer.base.comparison import TOLERANCES, CheckFailed, Tensors, stock_code, under_test
from finetune_trainer.checks.conditioning import condition_weights, well_conditioned
from finetune_trainer.checks.gradients import named_gradients
from finetune_trainer.checks.miniature_check import MiniatureCheck
from finetune_trainer.checks.miniature_roles import miniature_role
from finetune_trainer.checks.stock_step import LOSS, Examples, StockStep, loss_scale
from finetune_trainer.model.assembly import build_model
from finetune_trainer.model.build import BuildSettings, ModelBuild
from finetune_trainer.model.parameters import local_shard
from finetune_trainer.objectives.objective import Objective
from finetune_trainer.packing.documents import Document
from finetune_trainer.packing.packer import MicroBatch, Packer

AccumulateGradients = Callable[[ModelBuild, Objective, Sequence[MicroBatch], torch.amp.GradScaler], float]
"""The trainer's gradient accumulation, which returns the loss. It is passed in because it lives in a higher layer."""

_ROUNDS = 3
"""The number of sets of documents to try.

A gradient can be nearly zero on one set, which inflates its relative error.
"""
_FP8_TOLERANCE = 0.2
"""Each FP8 matmul is off by almost 4%, and a gradient has passed through about ten of them."""
_NEW_TOKEN_IDS = (3, 5)
_ZERO_GRADIENT = 1e-8
"""The fraction of the total gradient norm below which a gradient is only rounding noise, as for a key's bias."""
_ZERO_GRADIENT_SCALE = 1e-2
"""The fraction of the total gradient norm against which the error of such a zero gradient is measured."""


class StepCheck:
    """The step check for one precision. All ranks take part, but only rank 0 runs stock transformers."""

    def __init__(
        self,
        miniature: MiniatureCheck,
        objective: Objective,
        packer: Packer,
        accumulate: AccumulateGradients,
        settings: BuildSettings,
    ) -> None:
        self._miniature = miniature
        self._architecture = miniature.architecture
        self._scratch = tempfile.TemporaryDirectory(prefix="finetune-miniature-")  # It is removed with this object.
        self._folder = Path(self._scratch.name)
        self._objective = objective.for_miniature()
        self._packer = packer
        self._accumulate = accumulate
        role = miniature_role(settings.role, miniature.stock)
        new_token_ids = _NEW_TOKEN_IDS if settings.new_token_ids else ()
        self._settings = replace(
            settings, role=role, new_token_ids=new_token_ids, images=miniature.images, fp8_everywhere=True
        )
        self._tolerance = _FP8_TOLERANCE if settings.plan.precision == "fp8" else TOLERANCES[settings.dtype]
        self._world = settings.mesh.world
        self._in_fp32 = settings.dtype == torch.float32
        self._fp32_results: dict[int, Tensors] = {}

    def save_miniature(self, *, condition_config: bool = True) -> None:
        """Saves the miniature with conditioned weights. Raises CheckFailed if stock transformers cannot.

        transformers writes the files on rank 0 only.
        """
        self._architecture = self._miniature.architecture
        self._fp32_results.clear()
        if condition_config:
            # With two experts for each rank of an expert group, a token that reaches the wrong row of a stack shows.
            least = 2 * self._settings.plan.expert_parallel
            self._architecture = well_conditioned(self._architecture, keep_top_k=self._in_fp32, least_experts=least)
        torch.default_generator.manual_seed(0)
        with stock_code():
            model = self._architecture.build("eager")
        condition_weights(model, self._settings.dtype)
        with stock_code():
            model.save_pretrained(self._folder)

    def prepare_stock_reference(self) -> None:
        """Copies rank 0's miniature to every rank, and computes the fp32 result on rank 0.

        Raises CheckFailed there if stock transformers cannot take the step.
        """
        files = {file.name: file.read_bytes() for file in self._folder.iterdir() if file.is_file()}
        for name, content in self._world.broadcast(files).items():
            (self._folder / name).write_bytes(content)
        if self._world.rank == 0:
            self._stock = self._load_stock(torch.float32)
            if not all(tensor.isfinite().all() for tensor in self._fp32_result(0).values()):
                raise CheckFailed("its gradients on the miniature are not finite")

    def run(self, *, fuse: bool) -> list[str]:
        """Returns the names of the results that could not be judged. Raises CheckFailed if one is wrong."""
        adapters = self._world.broadcast(self._stock.adapters() if self._world.rank == 0 else {})
        with under_test():
            build = build_model(
                self._architecture, self._folder, replace(self._settings, fuse=fuse, times_fusions=False)
            )
        build.fsdp_root.train(self._miniature.stock.training)
        self._copy_adapters(adapters, build)
        errors: list[dict[str, float]] = []
        missed: list[str] = []
        for number in range(_ROUNDS):
            found = self._round(number, partial(self._own_step, build))
            if not_finite := self._world.broadcast([name for name, own in found.items() if not own.isfinite().all()]):
                raise CheckFailed(f"{not_finite[0]} is not finite")
            if self._world.rank == 0:
                errors.append(gradient_errors(found, self._required_fp32_result(number)))
                missed = [name for name in errors[0] if not any(own[name] <= self._tolerance for own in errors)]
            if not self._world.broadcast(missed):
                return []
        if failure := self._world.broadcast(self._first_fault(missed, errors) if self._world.rank == 0 else None):
            raise CheckFailed(failure)
        return self._world.broadcast(missed)

    def _first_fault(self, missed: list[str], errors: list[dict[str, float]]) -> str | None:
        """Returns a description of the first wrong result, or None.

        A result is wrong if, in most rounds, its error exceeds the tolerance plus twice the error of stock transformers
        on the CPU.
        """
        try:
            stock_errors = self._stock_errors()
        except CheckFailed:  # Stock transformers cannot take the step in this precision, so it excuses no error.
            stock_errors = [dict.fromkeys(missed, 0.0)] * _ROUNDS
        for name in missed:
            unexplained = [
                own[name]
                for own, stock_error in zip(errors, stock_errors, strict=True)
                if not own[name] <= self._tolerance + 2 * stock_error[name]
            ]
            if len(unexplained) > _ROUNDS / 2:
                return f"{name} is off by {min(unexplained):.2%}"
        return None

    def _stock_errors(self) -> list[dict[str, float]]:
        stock = self._load_stock(self._settings.dtype)
        if self._in_fp32:
            stock.perturb_weights()
        rounds = (self._round(number, partial(self._stock_step, stock)) for number in range(_ROUNDS))
        return [gradient_errors(found, self._fp32_result(number)) for number, found in enumerate(rounds)]

    def _round(self, number: int, step: Callable[[int], Tensors]) -> Tensors:
        """Returns one round's results.

        In half precision it stacks two steps, so that a gradient with few elements is unlikely to pass by luck.
        """
        steps = 1 if self._in_fp32 else 2
        return _stacked(step(draw) for draw in range(number * steps, (number + 1) * steps))

    def _fp32_result(self, number: int) -> Tensors:
        if number not in self._fp32_results:
            self._fp32_results[number] = self._round(number, partial(self._stock_step, self._stock))
        return self._fp32_results[number]

    def _required_fp32_result(self, number: int) -> Tensors:
        """Returns the fp32 result for a round, and raises RuntimeError if stock transformers fails.

        Stock transformers has already taken one step, so a failure now says nothing about the fast path and must end
        the attempt.
        """
        try:
            return self._fp32_result(number)
        except CheckFailed as failure:
            raise RuntimeError(f"stock transformers failed during the start-up check: {failure}") from failure

    def _own_step(self, build: ModelBuild, draw: int) -> Tensors:
        micro_batches = self._micro_batches(self._examples(draw, self._settings.mesh.data.rank))
        scale = loss_scale(self._settings.dtype)
        scaler = torch.amp.GradScaler(self._settings.mesh.device.type, init_scale=scale, enabled=scale != 1)
        build.checkpoint_model.zero_grad()
        with under_test():
            loss = self._accumulate(build, self._objective, micro_batches, scaler)
        gradients = {name: own / scale for name, own in named_gradients(build.checkpoint_model).items()}
        return {LOSS: torch.tensor(loss), **gradients}

    def _stock_step(self, stock: StockStep, draw: int) -> Tensors:
        size = self._settings.mesh.data.size
        batches = [(self._examples(draw, parity), len(range(parity, size, 2))) for parity in range(min(size, 2))]
        return stock.take(self._objective, batches)

    def _load_stock(self, dtype: torch.dtype) -> StockStep:
        stock = StockStep(self._architecture, self._folder, self._settings, dtype)
        stock.model.train(self._miniature.stock.training)
        return stock

    def _examples(self, draw: int, data_rank: int) -> Examples:
        """Returns random examples, which differ between even and odd data-parallel ranks.

        That exposes a missing gradient reduction, while stock transformers has to run only two batches.
        """
        seed = 2 * draw + data_rank % 2
        columns = [self._miniature.documents(seed + 100 * index) for index in range(self._sequences_per_example)]
        random = np.random.RandomState(seed)
        return [
            self._objective.check_example([_with_start_of(first, other) for other in (first, *others)], random)
            for first, *others in zip(*columns, strict=True)
        ]

    @property
    def _sequences_per_example(self) -> int:
        return self._objective.encoder.sequences_per_example

    def _micro_batches(self, examples: Examples) -> list[MicroBatch]:
        """Makes several micro-batches, so that the check covers gradient accumulation."""
        groups = [examples[:2], examples[2:]] if self._packer.packing else [[example] for example in examples]
        return [self._packer.micro_batch(group, self._sequences_per_example) for group in groups]

    @torch.no_grad()
    def _copy_adapters(self, adapters: Tensors, build: ModelBuild) -> None:
        for name, parameter in build.checkpoint_model.named_parameters():
            if ".lora_" in name:
                parameter.copy_(local_shard(adapters[name].to(self._settings.mesh.device), self._settings.trained_mesh))


def gradient_errors(found: Tensors, expected: Tensors) -> dict[str, float]:
    """Returns each result's L2 distance from the fp32 result, relative to that fp32 tensor's own norm."""
    sizes = {name: float(tensor.norm()) for name, tensor in expected.items()}
    total_norm = float(np.linalg.norm([size for name, size in sizes.items() if name != LOSS]))
    return {
        name: float((found[name] - expected[name]).norm())
        / (size if size > _ZERO_GRADIENT * total_norm else _ZERO_GRADIENT_SCALE * total_norm)
        for name, size in sizes.items()
    }


def _stacked(steps: Iterable[Tensors]) -> Tensors:
    results = list(steps)
    return {name: torch.stack([own[name].float() for own in results]) for name in results[0]}


def _with_start_of(first: Document, document: Document) -> Document:
    """Copies the first half of `first` into the document, because an example's sequences share their prompt."""
    half = len(first) // 2
    return replace(document, tokens=np.append(first.tokens[:half], document.tokens[half:]))
