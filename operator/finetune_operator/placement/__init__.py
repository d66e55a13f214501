"""From nodes, a spec and model facts to a plan. Pure: nothing here talks to a cluster."""

from finetune_operator.placement.fleet import Fleet
from finetune_operator.placement.local import LocalGpu, LocalMachine, plan_local
from finetune_operator.placement.nodes import Node
from finetune_operator.placement.planner import better_plan, plan_job, prepare_placement
from finetune_operator.placement.settings import Settings

__all__ = [
    "Fleet",
    "LocalGpu",
    "LocalMachine",
    "Node",
    "Settings",
    "better_plan",
    "plan_job",
    "plan_local",
    "prepare_placement",
]
