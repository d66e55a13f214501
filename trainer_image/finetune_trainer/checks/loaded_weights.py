"""Compares the real model's weights on each rank with its files, which the checks on a miniature never read."""

import math
from collections.abc import Iterator
from pathlib import Path

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.base.comparison import CheckFailed, first_failure
from finetune_trainer.data.sources.model_folder import ModelFolder
from finetune_trainer.model.build import ModelBuild
from finetune_trainer.model.heads.modules import head_slots
from finetune_trainer.model.plain_checkpoint import plain_slices
from finetune_trainer.model.roles import Adapted
from finetune_trainer.model.stock_names import is_within
from finetune_trainer.model.stored_names import StoredNames


def verify_loaded_weights(build: ModelBuild, directory: Path) -> None:
    """Collective. Compares only the first and last row of each weight's shard, so it reads very little."""
    if failure := first_failure(lambda: _check(build, directory), build.settings.mesh.world):
        message = (
            f"The loaded weights differ from the model's files: {failure}. Please report this with the model's name."
        )
        raise JobError(Reason.KERNEL_CHECK_FAILED, message)


@torch.no_grad()
def _check(build: ModelBuild, directory: Path) -> None:
    settings = build.settings
    named = build.hf_model.state_dict(keep_vars=True)
    weights = {name.replace(".token_adapter.", ".").replace(".base_layer", ""): named[name] for name in named}
    earlier = settings.earlier_adapter
    merged = list(earlier.changes if earlier else ())
    if isinstance(settings.role, Adapted):
        merged = [name for name in merged if is_within(name, settings.role.lora.train_modules)]
    # A sequence head may come from the adapter or the seed, and its rows follow the job's labels.
    changed = {id(weights[name]) for name in (*merged, *head_slots(build.hf_model))}
    names = StoredNames(build.hf_model, weights)
    folder = ModelFolder(UPath(directory), trust_code=False)
    for stored_name, stored in plain_slices(folder, settings.weight_dtype).items():
        name, converter, _ = names.loaded_name(stored_name)
        weight, shape = weights.get(name), stored.get_shape()
        # Skip tensors that the loader splits or joins, whose rows do not map directly to the model's. The check on the
        # miniature covers such conversions.
        if converter or not isinstance(weight, torch.nn.Parameter) or id(weight) in changed or not shape:
            continue
        for row, values in _outer_rows(weight, stored_rows=shape[0]):
            expected = stored[(slice(row, row + 1),)][0].to(values.dtype)
            if not torch.allclose(values.cpu(), expected, rtol=0, atol=0, equal_nan=True):
                raise CheckFailed(f"row {row} of {stored_name} differs on rank {settings.mesh.world.rank}")


def _outer_rows(weight: Tensor, stored_rows: int) -> Iterator[tuple[int, Tensor]]:
    """Yields the global index and values of the first and last row in this rank's shard of a weight.

    Embedding rows for new tokens are left out, because the files do not have them.
    """
    start, local = 0, weight
    if isinstance(weight, DTensor):
        mesh, local = weight.device_mesh, weight.to_local()
        start = mesh.get_local_rank(mesh.ndim - 1) * math.ceil(len(weight) / mesh.size(-1))
    rows = range(start, min(start + len(local), stored_rows))
    for row in {*rows[:1], *rows[-1:]}:
        yield row, local[row - start]
