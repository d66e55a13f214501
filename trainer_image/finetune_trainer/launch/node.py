"""Runs this node's ranks under torchrun's agent, and combines their outcomes into one."""

import logging
import math
import os
import signal
import sys
from collections.abc import Sequence
from pathlib import Path

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.outcome import Failure, Outcome, first_cause
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_trainer.base import limits, nccl
from finetune_trainer.base.environment import OFFLINE, RANK_DEFAULTS_VARIABLE, WITHOUT_TF32, allocator_environment
from finetune_trainer.base.mailbox import Mailbox
from finetune_trainer.kernels.cpu.malloc import MALLOC_ENVIRONMENT
from finetune_trainer.launch.failures import RankExit, describe_exit
from finetune_trainer.launch.stopping import on_stop_signal
from finetune_trainer.launch.watchdog import Watchdog
from finetune_trainer.output.attempts import OutputAttempt

_SAME_MOMENT_SECONDS = 3
_MAX_NCCL_WARNINGS = 20
_FLASH_ATTN_4 = {
    # flash-attn 4 compiles for seconds for each new kind of pack, and by default caches the result only in memory. With
    # a cache on disk, the start-up check's process and all ranks of a node share each compilation.
    "FLASH_ATTENTION_CUTE_DSL_CACHE_ENABLED": "1",
    # Python hides these warnings by default, but without an explicit filter flash-attn's compiler prints a dozen in
    # each process.
    "PYTHONWARNINGS": "ignore::DeprecationWarning",
}

log = logging.getLogger(__name__)


def run_ranks(
    assignment: Assignment, plan: Plan, attempt: OutputAttempt, node_rank: int, mailbox: Mailbox, watchdog: Watchdog
) -> Outcome:
    def stop(signal_number: int) -> None:
        second_ctrl_c = signal_number == signal.SIGINT and mailbox.stop_requested()
        if second_ctrl_c:
            watchdog.kill_ranks()
        mailbox.request_stop()

    # -P keeps files in the user's folder from shadowing libraries.
    arguments = ["-P", "-m", "finetune_trainer.launch.rank", str(mailbox.folder), str(attempt.number), str(os.getpid())]
    os.environ.update(rank_environment(assignment, plan))
    if plan.nodes > 1 and plan.vendor != "cpu":
        os.environ.update(nccl.logging_environment(mailbox.folder))
        nccl.raise_memlock_limit()
    oom_kills_before = limits.out_of_memory_kills()
    with on_stop_signal(stop), watchdog.watching():
        exits = _run_agent(arguments, assignment, plan, node_rank, mailbox.folder)
    oom_killed = limits.out_of_memory_kills() > oom_kills_before
    outcomes = mailbox.outcomes()
    crashes = [
        describe_exit(ended, out_of_memory=oom_killed)
        for ended in exits
        if ended.rank not in outcomes and ended.exit_code != -signal.SIGTERM and not watchdog.killed_ranks
    ]
    for warning in nccl.logged_warnings(mailbox.folder)[:_MAX_NCCL_WARNINGS]:
        log.warning("%s", warning)
    outcome = combine(outcomes, crashes, watchdog.failure, stopping=mailbox.stop_requested())
    return with_memlock_advice(outcome, plan.network)


def with_memlock_advice(outcome: Outcome, network: str | None) -> Outcome:
    """Adds advice about the memlock limit to an early failure that it may have caused.

    With too little locked memory, NCCL fails in its first collective, before the network check can warn.
    """
    failure, advice = outcome.failure, nccl.memlock_warning(network)
    if advice is None or failure is None or failure.reason not in (Reason.CRASHED, Reason.PEER_LOST):
        return outcome
    if outcome.progress and outcome.progress.runtime:
        return outcome
    return outcome.model_copy(update={"failure": failure.model_copy(update={"message": f"{advice} {failure.message}"})})


def combine(outcomes: dict[int, Outcome], crashes: list[Failure], stall: Failure | None, *, stopping: bool) -> Outcome:
    """Returns the node's outcome, with the first cause of any failure.

    `outcomes` are the ranks' reports, `crashes` describe ranks that left none, and `stall` comes from the watchdog.
    """
    progress = outcomes[0].progress if 0 in outcomes else None
    if any(outcome.result == "exported" for outcome in outcomes.values()):
        return Outcome(result="exported", progress=progress)
    reported = [outcome.failure for outcome in outcomes.values() if outcome.failure]
    failure = first_cause([*reported, stall] if stall else reported)
    if failure is None or failure.reason == Reason.PEER_LOST:
        # Once a rank has failed, torchrun kills the others, so a crash after the first report is only a consequence.
        first_report = min((report.unix_time or 0 for report in reported), default=math.inf)
        early_crashes = [crash for crash in crashes if (crash.unix_time or 0) <= first_report + _SAME_MOMENT_SECONDS]
        failure = first_cause([*early_crashes, *reported])
    if failure is None or (stopping and failure.reason == Reason.PEER_LOST):
        return Outcome(result="interrupted", progress=progress)
    return Outcome(result="failed", progress=progress, failure=failure)


def rank_environment(assignment: Assignment, plan: Plan) -> dict[str, str]:
    """Returns the ranks' environment: this process's variables, and defaults for those the user has not set."""
    defaults = {
        **limits.thread_environment(plan.processes_per_node),
        "PYTHONUNBUFFERED": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        **OFFLINE,
        **allocator_environment(plan.vendor),
    }
    if plan.vendor == "cpu":
        defaults |= MALLOC_ENVIRONMENT
    elif plan.precision == "fp32":
        defaults |= WITHOUT_TF32
    if plan.vendor == "nvidia":
        defaults |= _FLASH_ATTN_4
    if plan.nodes == 1 and sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"  # gloo would look up the host's own name, which need not resolve.
    added = {RANK_DEFAULTS_VARIABLE: " ".join(name for name in defaults if name not in os.environ)}
    return defaults | added | dict(os.environ) | {ASSIGNMENT_VARIABLE: assignment.to_variable()}


def _run_agent(
    arguments: Sequence[str], assignment: Assignment, plan: Plan, node_rank: int, logs: Path
) -> list[RankExit]:
    """Returns the ranks that did not exit with code 0."""
    # A single-node job uses the loopback address, so that it does not depend on the cluster's DNS.
    address = assignment.master_address if plan.nodes > 1 else "127.0.0.1"
    config = LaunchConfig(
        min_nodes=plan.nodes,
        max_nodes=plan.nodes,
        nproc_per_node=plan.processes_per_node,
        run_id=f"attempt-{assignment.attempt}",
        rdzv_backend="static",
        rdzv_endpoint=f"{address}:{assignment.master_port}",
        rdzv_configs={"rank": node_rank, "timeout": 120},
        local_addr=address if node_rank == 0 else None,
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(log_dir=str(logs)),
        # The agent must not handle SIGTERM, because it would kill the ranks 30 s later, whatever the grace period.
        signals_to_handle="SIGQUIT",
    )
    try:
        elastic_launch(config, sys.executable)(*arguments)
    except ChildFailedError as error:
        return [RankExit(rank, process.exitcode, process.timestamp) for rank, process in error.failures.items()]
    return []
