"""The manual keeps up with the code."""

import re
from pathlib import Path

import pytest
from prometheus_client import REGISTRY

import finetune_operator.controller.reconcile  # noqa: F401  # registers the metrics
from finetune_api.reasons import NOT_RETRYABLE, Reason
from finetune_operator.decisions.endings import UNCOUNTED_RESTARTS
from finetune_operator.decisions.launch import WORTH_WAITING
from support.world import World, failure

MANUAL = (Path(__file__).parents[2] / "docs" / "operations.md").read_text(encoding="utf-8")


def test_the_table_of_reasons_is_complete_and_says_what_the_operator_does():
    table = dict(re.findall(r"^\| `([A-Z]\w+)` \| ([^|]+) \|", MANUAL, re.MULTILINE))

    assert table.keys() == set(Reason)
    assert {reason for reason, effect in table.items() if effect == "restarts"} == set(UNCOUNTED_RESTARTS)
    assert all(table[reason].startswith("waits" if reason in WORTH_WAITING else "fails") for reason in NOT_RETRYABLE)


def test_every_metric_is_listed():
    names = [metric.name for metric in REGISTRY.collect() if metric.name.startswith("finetune_operator_")]

    assert names
    assert [name for name in names if f"| `{name.removeprefix('finetune_operator_')}" not in MANUAL] == []


@pytest.mark.parametrize("reason", [Reason.STALLED, Reason.CRASHED, Reason.STORAGE_UNAVAILABLE, Reason.PEER_LOST])
def test_a_reason_that_the_manual_says_is_retried_counts_against_max_restarts(reason):
    world = World().running()
    world.exit(world.pods[0], failure(reason))

    assert f"| `{reason}` | retries, up to `maxRestarts` |" in MANUAL
    assert (world.settle().state, world.status.restarts) == (("Restarting", reason), 1)
