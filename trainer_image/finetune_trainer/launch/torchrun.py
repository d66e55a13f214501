"""Starts this node's ranks under torchrun's agent."""

import sys
from collections.abc import Sequence
from pathlib import Path

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from finetune_api.assignment import Assignment
from finetune_api.plan import Plan
from finetune_trainer.launch.failures import Death


def run_agent(arguments: Sequence[str], assignment: Assignment, plan: Plan, node: int, logs: Path) -> list[Death]:
    config = LaunchConfig(
        min_nodes=plan.nodes,
        max_nodes=plan.nodes,
        nproc_per_node=plan.processes_per_node,
        run_id=f"attempt-{assignment.attempt}",
        rdzv_backend="static",
        rdzv_endpoint=f"{assignment.master_address}:{assignment.master_port}",
        rdzv_configs={"rank": node, "timeout": 120},
        local_addr=assignment.master_address if node == 0 else None,
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(log_dir=str(logs)),
        # On a signal that it handles, the agent kills the ranks after 30 s, whatever the grace period.
        signals_to_handle="SIGQUIT",
    )
    try:
        elastic_launch(config, sys.executable)(*arguments)
    except ChildFailedError as error:
        return [Death(rank, process.exitcode, process.timestamp) for rank, process in error.failures.items()]
    return []
