"""The host copies from which checkpoints are written."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from upath import UPath

from finetune_api.spec.output import CheckpointSpec
from finetune_trainer.model.parameters import gathered
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.checkpoints import checkpointer
from finetune_trainer.output.checkpoints.checkpointer import Checkpointer
from finetune_trainer.output.checkpoints.state import TrainingState
from finetune_trainer.output.files import write_durably
from finetune_trainer.output.tensors import local_shard
from support.ranks import run_ranks

pytestmark = pytest.mark.slow


def half_sharded(device, seed):
    """The first layer is sharded, unevenly on two ranks, and the second is a plain replica."""
    torch.manual_seed(seed)
    model = nn.Sequential(nn.Linear(6, 5), nn.Linear(5, 3)).to(device)
    fully_shard(model[0], mesh=init_device_mesh(device, (dist.get_world_size(),)))
    optimizer = torch.optim.AdamW([{"params": layer.parameters()} for layer in model], fused=True)

    def step():
        model(torch.ones(2, 6, device=device)).sum().backward()
        optimizer.step()

    return TrainingState(model, optimizer), step


def checkpointer_of(attempt, state):
    return Checkpointer(attempt, CheckpointSpec(), state, torch.amp.GradScaler("cpu", enabled=False), lambda _: None)


def whole(state):
    return {name: gathered(tensor).cpu().clone() for name, tensor in state.tensors().items()}


def save_and_restore(attempt, device):
    """Returns, for each of three saves, where its tensors lay and whether they were pinned."""
    saves, write_shards = [], checkpointer.write_shards

    def spy(folder, tensors, group):
        parts = [local_shard(tensor) for tensor in tensors.values()]
        assert all(part.is_cpu for part in parts)
        saves.append([(part.data_ptr(), device == "cuda" and part.is_pinned()) for part in parts])
        return write_shards(folder, tensors, group)

    checkpointer.write_shards = spy
    state, step = half_sharded(device, seed=0)
    saver = checkpointer_of(attempt, state)
    for number in (1, 2):
        step()
        expected = whole(state)
        saver.save_in_background(number, b"")
    step()
    saver.wait()
    restored, _ = half_sharded(device, seed=1)
    checkpointer_of(attempt, restored).restore()
    torch.testing.assert_close(whole(restored), expected, rtol=0, atol=0)
    saver.save_now(3, b"")
    return saves


@pytest.fixture
def attempt(tmp_path):
    claimed = OutputAttempt(UPath(tmp_path), 1)
    write_durably(claimed.holder_path, b"")
    return claimed


def test_sharded_and_replicated_weights_are_saved_together_through_the_same_buffers(attempt):
    for first, second, _ in run_ranks(2, save_and_restore, attempt, "cpu"):
        assert first == second


@pytest.mark.gpu
def test_on_a_gpu_the_buffers_are_pinned_and_serve_the_last_save_too(attempt):
    ((first, second, last),) = run_ranks(1, save_and_restore, attempt, "cuda", backend="cpu:gloo,cuda:nccl")
    assert first == second == last
    assert all(pinned for _, pinned in last)
