"""Lets one replica act at a time. The others keep their caches warm.

The official client's election cannot create a Lease in version 37, and ends at the first lost connection.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from finetune_operator.cluster.api import LEASES, UNAVAILABLE, Api, ApiError, is_outage
from finetune_operator.inputs.records import Body

_DURATION, _RENEW_DEADLINE, _RETRY = 15, 10, 2

logger = logging.getLogger(__name__)


class Lease:
    def __init__(self, api: Api, namespace: str, name: str, identity: str) -> None:
        self.held = asyncio.Event()
        self._api = api
        self._metadata = {"namespace": namespace, "name": name}
        self._path = LEASES.path(namespace, name)
        self._identity = identity
        self._seen_version = ""
        self._seen_at = 0.0

    async def run(self, on_outage: Callable[[], None]) -> None:
        loop, expiry = asyncio.get_running_loop(), None
        while True:
            asked_at = loop.time()
            try:
                if await asyncio.wait_for(self._acquire_or_renew(), _RENEW_DEADLINE):
                    if expiry:
                        expiry.cancel()
                    expiry = loop.call_at(asked_at + _RENEW_DEADLINE, self._expire)
                    if not self.held.is_set():
                        logger.info("Leading as %s", self._identity)
                        self.held.set()
            except UNAVAILABLE as error:
                logger.warning("Cannot take or renew the Lease: %r", error)
                if is_outage(error):
                    on_outage()
            await asyncio.sleep(_RETRY)

    async def _acquire_or_renew(self) -> bool:
        now = datetime.now(UTC).isoformat(timespec="microseconds")
        mine = {"holderIdentity": self._identity, "leaseDurationSeconds": _DURATION, "renewTime": now}
        try:
            lease = await self._api.call("GET", self._path)
        except ApiError as error:
            if error.code != 404:
                raise
            await self._api.create(LEASES, {"metadata": self._metadata, "spec": mine})
            return True
        if self._is_anothers(lease):
            return False
        await self._api.call("PUT", self._path, lease | {"spec": mine})  # Refused if another was faster.
        return True

    def _is_anothers(self, lease: Body) -> bool:
        """Judged by how long it has stood still on this clock, since the clocks of two nodes may differ."""
        if lease["metadata"]["resourceVersion"] != self._seen_version:
            self._seen_version, self._seen_at = lease["metadata"]["resourceVersion"], time.monotonic()
        holder = lease["spec"].get("holderIdentity")
        return bool(holder) and holder != self._identity and time.monotonic() - self._seen_at < _DURATION

    def _expire(self) -> None:
        logger.warning("The Lease was not renewed in time; pausing")
        self.held.clear()

    async def release(self) -> None:
        """Spares the next leader the wait for the Lease to run out."""
        if not self.held.is_set():
            return
        self.held.clear()
        holder = {"path": "/spec/holderIdentity"}
        operations = [holder | {"op": "test", "value": self._identity}, holder | {"op": "remove"}]
        try:
            await self._api.patch(self._path, operations)
        except UNAVAILABLE as error:
            logger.warning("Cannot release the Lease: %r", error)
