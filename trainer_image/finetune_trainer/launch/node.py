"""Runs this node's ranks to their end, and makes one outcome of theirs."""

import os
import signal
import subprocess
import sys
import time
from collections.abc import Sequence

from finetune_api.assignment import ASSIGNMENT_VARIABLE, Assignment
from finetune_api.outcome import Failure, Outcome, first_cause
from finetune_api.plan import Plan
from finetune_api.reasons import Reason
from finetune_trainer.base import limits
from finetune_trainer.base.mailbox import Mailbox
from finetune_trainer.launch.failures import Death, describe_death
from finetune_trainer.launch.stopping import on_stop_signal
from finetune_trainer.launch.watchdog import Watchdog
from finetune_trainer.output.attempts import OutputAttempt

OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
"""Everything has been fetched by now, and some models would ask the hub for kernels as they are imported."""
LONE_RANK = {"RANK": "0", "LOCAL_RANK": "0", "WORLD_SIZE": "1", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": "0"}
_SAME_MOMENT_SECONDS = 3


def run_ranks(
    assignment: Assignment, plan: Plan, attempt: OutputAttempt, node: int, mailbox: Mailbox, watchdog: Watchdog
) -> Outcome:
    def stop(number: int) -> None:
        if number == signal.SIGINT and mailbox.stop_requested():
            watchdog.end_ranks()
        mailbox.ask_to_stop()

    # -P keeps files in the user's folder from shadowing libraries.
    arguments = ["-P", "-m", "finetune_trainer.launch.rank", str(mailbox.folder), str(attempt.number), str(os.getpid())]
    os.environ.update(rank_environment(assignment, plan))
    kills_before = limits.out_of_memory_kills()
    with on_stop_signal(stop), watchdog.watching():
        if plan.ranks == 1:
            deaths = _run_alone(arguments)
        else:
            from finetune_trainer.launch.torchrun import run_agent

            deaths = run_agent(arguments, assignment, plan, node, mailbox.folder)
    outcomes = mailbox.outcomes()
    silent = [
        describe_death(death, out_of_memory=limits.out_of_memory_kills() > kills_before)
        for death in deaths
        if death.rank not in outcomes and death.exit_code != -signal.SIGTERM and not watchdog.ended_ranks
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


def _run_alone(arguments: Sequence[str]) -> list[Death]:
    """A lone rank has nobody to meet, and torchrun would cost the launcher seconds for importing torch."""
    code = subprocess.call([sys.executable, *arguments], env=os.environ | LONE_RANK, start_new_session=True)
    return [Death(0, code, time.time())] if code else []


def rank_environment(assignment: Assignment, plan: Plan) -> dict[str, str]:
    defaults = {
        "OMP_NUM_THREADS": str(limits.threads_per_rank(plan.processes_per_node)),
        "PYTHONUNBUFFERED": "1",
        "TOKENIZERS_PARALLELISM": "false",
        "HF_HUB_DISABLE_PROGRESS_BARS": "1",
        **OFFLINE,
    }
    if plan.vendor == "cpu":
        # glibc would hand each large tensor back to the kernel, and faulting it in again costs a tenth of a step.
        defaults |= {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}
        # Its caches of small chunks keep freed tensors from merging, which makes the heap a sixth larger.
        defaults["GLIBC_TUNABLES"] = "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0"
    if plan.nodes == 1 and sys.platform == "linux":
        defaults["GLOO_SOCKET_IFNAME"] = "lo"  # The host's own name need not resolve.
    return defaults | dict(os.environ) | {ASSIGNMENT_VARIABLE: assignment.to_variable()}
