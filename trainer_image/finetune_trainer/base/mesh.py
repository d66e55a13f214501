"""This rank's device, and how the ranks are arranged."""

import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Self

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from finetune_api.errors import JobError
from finetune_api.plan import Plan
from finetune_api.reasons import Reason

# Ranks wait here for a slow load or export. The launcher, not this limit, notices a stall.
_COLLECTIVE_TIMEOUT = timedelta(hours=12)


@dataclass(frozen=True)
class Mesh:
    """Two views of one grid. Neighbouring ranks share examples and weights, so that both stay inside a node."""

    device: torch.device
    weights: DeviceMesh | None
    """(shard) or (replicate, shard); None without FSDP."""
    data_rank: int
    data_size: int
    context_group: dist.ProcessGroup | None
    """The ranks that share this rank's examples; None without context parallelism."""

    @classmethod
    def arrange(cls, device: torch.device, plan: Plan) -> Self:
        ranks, shard_size, context_size = dist.get_world_size(), plan.shard_size, plan.context_parallel
        if ranks == 1 and plan.precision == "fp32":
            weights = None  # With nothing to gather or cast, FSDP would only copy every weight back and forth.
        elif shard_size == ranks:
            weights = init_device_mesh(device.type, (ranks,), mesh_dim_names=("shard",))
        else:
            shape = (ranks // shard_size, shard_size)
            weights = init_device_mesh(device.type, shape, mesh_dim_names=("replicate", "shard"))
        context_group = dist.new_subgroups(context_size)[0] if context_size > 1 else None
        return cls(device, weights, dist.get_rank() // context_size, ranks // context_size, context_group)


def join_ranks(plan: Plan, *, on_cpu: bool) -> Mesh:
    device = torch.device("cpu") if on_cpu else _claim_gpu(plan)
    if not dist.is_initialized():
        # The start-up check and checkpoints exchange CPU tensors on GPU nodes too.
        dist.init_process_group("gloo" if on_cpu else "cpu:gloo,cuda:nccl", timeout=_COLLECTIVE_TIMEOUT)
    return Mesh.arrange(device, plan)


def first_objection(own: str | None) -> str | None:
    """The lowest rank's objection, on every rank, so that all take the same path."""
    objections: list[str | None] = [None] * dist.get_world_size()
    dist.all_gather_object(objections, own)
    return next((objection for objection in objections if objection), None)


def _claim_gpu(plan: Plan) -> torch.device:
    found = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if found < plan.processes_per_node:
        raise JobError(
            Reason.GPU_NOT_FOUND,
            f"The plan gives this pod {plan.processes_per_node} {plan.vendor} GPU(s), but torch {torch.__version__} "
            f"sees {found}. Check the node's driver, the runtime class, and that the image is built for this vendor.",
        )
    device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
    torch.cuda.set_device(device)
    return device
