"""Lets one replica act at a time. The others keep their caches warm."""

import asyncio
import logging

from kubernetes.aio.leaderelection.electionconfig import Config
from kubernetes.aio.leaderelection.leaderelection import LeaderElection
from kubernetes.aio.leaderelection.resourcelock.leaselock import LeaseLock

from finetune_operator.cluster.api import LEASES, UNAVAILABLE, Api

_DURATION, _RENEW_DEADLINE, _RETRY = 15, 10, 2

logger = logging.getLogger(__name__)


class Lease:
    """The client's own loop ends at the first lost connection; this one pauses and tries on."""

    def __init__(self, api: Api, namespace: str, name: str, identity: str) -> None:
        self.held = asyncio.Event()
        self._api = api
        self._path = LEASES.path(namespace, name)
        self._identity = identity
        lock = LeaseLock(name, namespace, identity, api.client)
        unused = self.held.wait  # The callbacks belong to that loop.
        self._election = LeaderElection(Config(lock, _DURATION, _RENEW_DEADLINE, _RETRY, unused, unused))

    async def run(self) -> None:
        loop, expiry = asyncio.get_running_loop(), None
        while True:
            asked_at = loop.time()
            if await self._acquire_or_renew():
                if expiry:
                    expiry.cancel()
                expiry = loop.call_at(asked_at + _RENEW_DEADLINE, self._expire)
                if not self.held.is_set():
                    logger.info("Leading as %s", self._identity)
                    self.held.set()
            await asyncio.sleep(_RETRY)

    async def _acquire_or_renew(self) -> bool:
        try:
            return bool(await asyncio.wait_for(self._election.try_acquire_or_renew(), _RENEW_DEADLINE))
        except UNAVAILABLE as error:
            logger.warning("Cannot reach the Lease: %r", error)
            return False

    def _expire(self) -> None:
        logger.warning("The Lease was not renewed in time; pausing")
        self.held.clear()

    async def release(self) -> None:
        """Spares the next leader the wait for the Lease to run out."""
        if self.held.is_set():
            self.held.clear()
            holder = {"path": "/spec/holderIdentity"}
            try:
                await self._api.patch(
                    self._path, [holder | {"op": "test", "value": self._identity}, holder | {"op": "remove"}]
                )
            except UNAVAILABLE as error:
                logger.warning("Cannot release the Lease: %r", error)
