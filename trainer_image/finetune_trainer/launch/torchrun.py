"""Runs this node's ranks under torchrun's agent, and makes one outcome of theirs."""

import os
import signal
import sys
from collections.abc import Mapping

from torch.distributed.elastic.multiprocessing import DefaultLogsSpecs
from torch.distributed.elastic.multiprocessing.errors import ChildFailedError, ProcessFailure
from torch.distributed.launcher.api import LaunchConfig, elastic_launch

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.outcome import Failure, Outcome, first_cause
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_trainer.launch import allowance
from finetune_trainer.launch.failures import describe_death
from finetune_trainer.launch.mailbox import Mailbox
from finetune_trainer.launch.stopping import on_stop_signal
from finetune_trainer.launch.watchdog import Watchdog
from finetune_trainer.output.attempts import Attempt

_SAME_MOMENT_SECONDS = 3


def run_ranks(
    assignment: Assignment, plan: Plan, attempt: Attempt, node: int, mailbox: Mailbox, watchdog: Watchdog
) -> Outcome:
    config = LaunchConfig(
        min_nodes=plan.nodes,
        max_nodes=plan.nodes,
        nproc_per_node=plan.processes_per_node,
        run_id=f"attempt-{attempt.number}",
        rdzv_backend="static",
        rdzv_endpoint=f"{assignment.master_address}:{assignment.master_port}",
        rdzv_configs={"rank": node, "timeout": 120},
        local_addr=assignment.master_address if node == 0 else None,
        max_restarts=0,
        logs_specs=DefaultLogsSpecs(log_dir=str(mailbox.folder)),
        # On a signal that it handles, the agent kills the ranks after 30 s, whatever the grace period.
        signals_to_handle="SIGQUIT",
    )

    def stop(number: int) -> None:
        if number == signal.SIGINT and mailbox.stop_requested():
            watchdog.end_ranks()
        mailbox.ask_to_stop()

    arguments = ("-m", "finetune_trainer.launch.rank", str(mailbox.folder), str(attempt.number), str(os.getpid()))
    kills_before = allowance.out_of_memory_kills()
    deaths: Mapping[int, ProcessFailure] = {}
    os.environ.update(_rank_environment(assignment, plan))
    with on_stop_signal(stop), watchdog.watching():
        try:
            elastic_launch(config, sys.executable)(*arguments)
        except ChildFailedError as error:
            deaths = error.failures
    outcomes = mailbox.outcomes()
    silent = [
        describe_death(
            rank, death.exitcode, death.timestamp, out_of_memory=allowance.out_of_memory_kills() > kills_before
        )
        for rank, death in deaths.items()
        if rank not in outcomes and death.exitcode != -signal.SIGTERM and not watchdog.ended_ranks
    ]
    return combine(outcomes, silent, watchdog.failure, stopping=mailbox.stop_requested())


def combine(outcomes: dict[int, Outcome], silent: list[Failure], stall: Failure | None, *, stopping: bool) -> Outcome:
    """One outcome for the node, from what its ranks said, the ranks that died silently, and the watchdog's verdict."""
    progress = outcomes[0].progress if 0 in outcomes else None
    if any(outcome.result == "exported" for outcome in outcomes.values()):
        return Outcome(result="exported", progress=progress)
    spoken = [outcome.failure for outcome in outcomes.values() if outcome.failure]
    # Once one rank has failed, torchrun kills those that linger. Their deaths are not causes.
    first_word = min((failure.unix_time or 0 for failure in spoken), default=float("inf"))
    causes = [death for death in silent if (death.unix_time or 0) <= first_word + _SAME_MOMENT_SECONDS]
    named = first_cause([*spoken, *filter(None, [stall])])
    failure = named if named and named.reason != Reason.PEER_LOST else first_cause([*causes, *spoken])
    if failure is None or (stopping and failure.reason == Reason.PEER_LOST):
        return Outcome(result="interrupted", progress=progress)
    return Outcome(result="failed", progress=progress, failure=failure)


def _rank_environment(assignment: Assignment, plan: Plan) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(allowance.threads_per_rank(plan.processes_per_node)),
        "PYTHONUNBUFFERED": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
    }
    if plan.nodes == 1 and sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"  # The host's own name need not resolve.
    return defaults | dict(os.environ) | {ASSIGNMENT_VARIABLE: assignment.to_variable(), "PYTHONSAFEPATH": "1"}
