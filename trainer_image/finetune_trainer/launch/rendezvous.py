"""The nodes wait for each other before torchrun starts.

Unlike torchrun's own rendezvous, this wait can be interrupted, and its timeout names the nodes that are missing.
"""

import logging
import socket
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import partial

from torch.distributed import DistError, TCPStore  # type: ignore[attr-defined]
from upath import UPath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_trainer.launch.watchdog import Watchdog
from finetune_trainer.output.attempts import OutputAttempt
from finetune_trainer.output.ownership import read_holder

log = logging.getLogger(__name__)

ARRIVAL_SECONDS = 900.0
VISIBILITY_SECONDS = 65.0
"""How long to wait for node 0's file to appear. NFS clients cache a folder's listing for up to a minute."""
_POLL_SECONDS = 0.2
_REMINDER_SECONDS = 30
_SHARING_SECONDS = 1.0


class Rendezvous:
    """Node 0 hosts the TCPStore, which torchrun then shares, so keep this object until the ranks have ended."""

    def __init__(self, address: str, port: int, node_rank: int, nodes: int) -> None:
        self._node_rank = node_rank
        self._nodes = nodes
        self._deadline = time.monotonic() + ARRIVAL_SECONDS
        is_reachable = partial(_resolves, address) if node_rank == 0 else partial(_accepts_connections, address, port)
        self._wait(lambda: None if is_reachable() else f"node 0 ({address}:{port})")
        self._store = TCPStore(
            address,
            port,
            is_master=node_rank == 0,
            timeout=timedelta(seconds=60),
            wait_for_workers=False,
            multi_tenant=True,
        )

    def join_attempt(self, output: UPath) -> OutputAttempt:
        """Returns the attempt that node 0 announced, once its holder file is visible from this node."""
        self._wait(lambda: None if self._store.check(["finetune/attempt"]) else "node 0 to acquire the output")
        number, token = self._store.get("finetune/attempt").decode().split(" ")
        attempt = OutputAttempt(output, int(number))
        deadline = time.monotonic() + VISIBILITY_SECONDS
        while not ((holder := read_holder(attempt)) and holder.token == token):
            if time.monotonic() > deadline:
                message = (
                    f"node {self._node_rank} does not see the files that node 0 writes to the output; "
                    "use a ReadWriteMany claim or s3://, or train on one node"
                )
                raise JobError(Reason.STORAGE_NOT_SHARED, message, "spec.output.uri")
            time.sleep(_POLL_SECONDS)
        return attempt

    def announce_attempt(self, attempt: OutputAttempt) -> None:
        """Publishes the attempt to the other nodes. Node 0 calls this once it has acquired the output."""
        holder = read_holder(attempt)
        self._store.set("finetune/attempt", f"{attempt.number} {holder.token if holder else ''}")

    def wait_for_all_nodes(self) -> None:
        self._store.set(f"finetune/node/{self._node_rank}", "here")
        everyone = [f"finetune/node/{node}" for node in range(self._nodes)]

        def absent() -> str | None:
            if self._store.check(everyone):
                return None
            missing = [str(node) for node, key in enumerate(everyone) if not self._store.check([key])]
            return f"node {', '.join(missing[:20])}" if missing else None

        self._wait(absent)

    @contextmanager
    def sharing_activity(self, watchdog: Watchdog) -> Iterator[None]:
        """Shares each node's signs of life with all watchdogs, since a node that waits for another has not stalled."""
        done = threading.Event()

        def share() -> None:
            sent = 0
            try:
                while not done.wait(_SHARING_SECONDS * max(1, self._nodes / 16)):
                    own = watchdog.own_signs_of_life
                    watchdog.all_signs_of_life, sent = self._store.add("finetune/alive", own - sent), own
            except DistError as error:
                log.info(
                    "node 0 has ended, so stall detection now uses only this node's activity: %s",
                    str(error).partition("\n")[0],
                )

        # The store blocks while node 0 is frozen, so the watchdog's own thread must not ask it.
        thread = threading.Thread(target=share, name="activity", daemon=True)
        thread.start()
        try:
            yield
        finally:
            done.set()
            thread.join(_SHARING_SECONDS)

    def _wait(self, absent: Callable[[], str | None]) -> None:
        """Polls until `absent` returns None. Any other result is a description of what is still being waited for."""
        remind_at = time.monotonic() + 2
        while who := absent():
            if time.monotonic() > self._deadline:
                message = f"waited {ARRIVAL_SECONDS:.0f} s for {who}; see that pod's Events, and any NetworkPolicy"
                raise JobError(Reason.PEER_LOST, message)
            if time.monotonic() > remind_at:
                log.info("waiting for %s", who)
                remind_at = time.monotonic() + _REMINDER_SECONDS
            # All nodes poll one store, so a larger job polls less often.
            time.sleep(_POLL_SECONDS * max(1, self._nodes / 16))


def _resolves(address: str) -> bool:
    try:
        socket.getaddrinfo(address, None)
    except OSError:
        return False
    return True


def _accepts_connections(address: str, port: int) -> bool:
    try:
        socket.create_connection((address, port), timeout=5).close()
    except OSError:
        return False
    return True
