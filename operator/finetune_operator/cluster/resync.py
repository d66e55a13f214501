"""Checks the cache against lists from the API server, at the start and then periodically.

kopf's `on.event` says neither when the first list is complete nor what was deleted while a watch was down.
"""

import asyncio
import contextlib
import logging

from finetune_operator.cluster.api import UNAVAILABLE, Api, ResourceType, is_outage
from finetune_operator.cluster.cache import ClusterCache
from finetune_operator.cluster.object_store import Key, key_of

_PERIOD_SECONDS = 300
_PAUSE_SECONDS = 2
_CHECK_SECONDS = 0.1
_IDLE_CHECKS_BEFORE_RELIST = 50

logger = logging.getLogger(__name__)


class Resync:
    def __init__(self, api: Api, cache: ClusterCache, namespaces: list[str]) -> None:
        self.complete = asyncio.Event()
        """The event that is set once the cache is filled.

        Until then, a missing object would look like a deleted one.
        """
        self._api = api
        self._cache = cache
        self._namespaces: list[str | None] = [*namespaces] or [None]
        self._due = asyncio.Event()

    def request(self) -> None:
        """Asks for a resync soon."""
        if self.complete.is_set():
            self._due.set()

    async def run(self) -> None:
        for kind in self._cache.stores:
            await self._wait_until_cached(kind)
        self.complete.set()
        logger.info(
            "The caches are filled", extra={"jobs": len(self._cache.jobs), "nodes": len(self._cache.fleet.nodes)}
        )
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _PERIOD_SECONDS)
            await asyncio.sleep(_PAUSE_SECONDS)  # After an outage every watch lists again, and one resync covers all.
            self._due.clear()
            for kind in self._cache.stores:
                await self._list(kind)
            self._cache.prune()

    async def _wait_until_cached(self, kind: ResourceType) -> None:
        """Waits until the watch has delivered every listed object."""
        store = self._cache.stores[kind]
        missing = await self._list(kind)
        idle_checks = 0
        while missing:
            await asyncio.sleep(_CHECK_SECONDS)
            still_missing = {key: uid for key, uid in missing.items() if not store.has_seen(key, uid)}
            idle_checks = idle_checks + 1 if still_missing == missing else 0
            missing = still_missing
            if idle_checks == _IDLE_CHECKS_BEFORE_RELIST:  # The missing objects may have been deleted meanwhile.
                missing = await self._list(kind)
                idle_checks = 0

    async def _list(self, kind: ResourceType) -> dict[Key, str]:
        """Returns the UID of each object that exists, and drops all others from the cache."""
        while True:
            try:
                listed: dict[Key, str] = {}
                for namespace in self._namespaces if kind.namespaced else [None]:
                    listed |= await self._list_in(kind, namespace)
                return listed
            except UNAVAILABLE as error:
                logger.warning("Cannot list %s: %r", kind.plural, error)
                if is_outage(error):
                    self._cache.record_outage()
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _list_in(self, kind: ResourceType, namespace: str | None) -> dict[Key, str]:
        listed: dict[Key, str] = {}
        version = 0
        async for page in self._api.metadata_pages(kind, namespace):
            listed |= {key_of(item): item["metadata"]["uid"] for item in page.get("items") or ()}
            version = int(page["metadata"]["resourceVersion"])
        self._cache.stores[kind].drop_missing(namespace, listed, version)
        return listed
