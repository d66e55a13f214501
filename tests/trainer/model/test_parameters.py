"""Sharding a tensor and gathering it again."""

import pytest
import torch

from finetune_trainer.base.mesh import Mesh
from finetune_trainer.model.parameters import gathered, local_shard
from support.engines import Case
from support.models import save_tiny_model
from support.ranks import run_ranks
from support.stock import random_rows


@pytest.mark.parametrize("shard_size", [1, 2, 4])
def test_gathering_restores_a_tensor_whose_last_shards_are_short_or_empty(shard_size):
    tensors = [torch.randn(shape) for shape in [(1,), (5, 3), (8, 2, 3), (9, 1)]]

    def shard_and_gather():
        mesh = Mesh.arrange(torch.device("cpu"), shard_size=shard_size, context_size=1).weights
        return [gathered(local_shard(tensor, mesh)) for tensor in tensors]

    for restored in run_ranks(4, shard_and_gather):
        torch.testing.assert_close(restored, tensors, rtol=0, atol=0)


def test_a_job_issues_no_coalesced_collective_because_gloo_can_corrupt_the_heap_in_one(tmp_path):
    # This mixture keeps its router's bias in fp32, outside FSDP, so the trainer gathers it by itself.
    experts = {"n_routed_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "head_dim": 16}
    model = save_tiny_model(tmp_path, "glm4_moe", first_k_dense_replace=0, **experts)

    def collectives():
        with torch.profiler.profile() as profile:
            Case(model, random_rows([9, 22]), plan={"precision": "bf16"}).record()
        names = {event.name() for event in profile.profiler.kineto_results.events()}
        return {name for name in names if name.startswith("c10d::")}

    issued = run_ranks(2, collectives)[0]

    assert "c10d::_allgather_base_" in issued
    assert [name for name in issued if "coalesced" in name] == []
