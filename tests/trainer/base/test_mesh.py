"""Which ranks each axis holds, and how long its collectives wait."""

from datetime import timedelta
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

from finetune_trainer.base.mesh import join_ranks, new_host_axis
from support.ranks import run_ranks


def timeout_of(group):
    return group._get_backend(torch.device("cpu")).options._timeout


def describe(shard_size, context_size):
    plan = SimpleNamespace(shard_size=shard_size, context_parallel=context_size, expert_parallel=1)
    mesh = join_ranks(plan, on_cpu=True)
    groups = {"data": mesh.data.group, "context": mesh.context.group}
    groups |= {name: mesh.weights.get_group(name) for name in mesh.weights.mesh_dim_names}
    shared = {name: group for name, group in groups.items() if group is not None and group.size() > 1}
    assert mesh.weights._get_root_mesh().get_group() is mesh.world.group
    assert {timeout_of(group) for group in shared.values()} == {timedelta(hours=12)}
    return {name: dist.get_process_group_ranks(group) for name, group in shared.items()}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("shard_size", "context_size", "of_rank_1"),
    [
        (2, 2, {"data": [1, 3], "context": [0, 1], "replicate": [1, 3], "shard": [0, 1]}),
        (4, 1, {"data": [0, 1, 2, 3], "shard": [0, 1, 2, 3]}),
        (1, 4, {"context": [0, 1, 2, 3], "replicate": [0, 1, 2, 3]}),
    ],
)
def test_neighbours_share_context_and_shards_and_wait_long_for_each_other(shard_size, context_size, of_rank_1):
    assert run_ranks(4, describe, shard_size, context_size)[1] == of_rank_1


def test_a_host_axis_exchanges_python_values():
    def exchange():
        axis = new_host_axis()
        assert timeout_of(axis.group) == timedelta(days=1)
        first = axis.compute_on_rank_zero(lambda: f"from {axis.rank}")
        return axis.any(axis.rank == 1, False), first, axis.gather_on_rank_zero(axis.rank)

    assert run_ranks(2, exchange) == [([True, False], "from 0", [0, 1]), ([True, False], "from 0", [])]
