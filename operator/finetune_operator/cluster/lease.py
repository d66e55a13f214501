"""Leader election on a Lease. The replicas that do not lead keep their caches filled.

The official client's election cannot create a Lease in version 37, and ends at the first lost connection.
"""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import UTC, datetime

from finetune_operator.cluster.api import LEASES, UNAVAILABLE, Api, ApiError, is_outage
from finetune_operator.inputs.records import Body

# These durations are in seconds, and are client-go's defaults.
_DURATION = 15
_RENEW_DEADLINE = 10
_RETRY = 2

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
        loop = asyncio.get_running_loop()
        expiry = None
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
        own_spec = {"holderIdentity": self._identity, "leaseDurationSeconds": _DURATION, "renewTime": now}
        try:
            lease = await self._api.call("GET", self._path)
        except ApiError as error:
            if error.code != 404:
                raise
            await self._api.create(LEASES, {"metadata": self._metadata, "spec": own_spec})
            return True
        if self._is_held_by_another(lease):
            return False
        # This fails with a conflict if another replica took the Lease first.
        await self._api.call("PUT", self._path, lease | {"spec": own_spec})
        return True

    def _is_held_by_another(self, lease: Body) -> bool:
        """Returns whether another replica holds the Lease and it has not expired.

        Expiry is measured on this replica's clock from the last change seen, because nodes' clocks may differ.
        """
        if lease["metadata"]["resourceVersion"] != self._seen_version:
            self._seen_version, self._seen_at = lease["metadata"]["resourceVersion"], time.monotonic()
        holder = lease["spec"].get("holderIdentity")
        return bool(holder) and holder != self._identity and time.monotonic() - self._seen_at < _DURATION

    def _expire(self) -> None:
        logger.warning("The Lease was not renewed in time; pausing")
        self.held.clear()

    async def release(self) -> None:
        """Gives up the Lease, so that the next leader need not wait for it to expire."""
        if not self.held.is_set():
            return
        self.held.clear()
        holder = {"path": "/spec/holderIdentity"}
        operations = [holder | {"op": "test", "value": self._identity}, holder | {"op": "remove"}]
        try:
            await self._api.patch(self._path, operations)
        except UNAVAILABLE as error:
            logger.warning("Cannot release the Lease: %r", error)
