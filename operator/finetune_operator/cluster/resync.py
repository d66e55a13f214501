"""Compares the cache with lists of names.

kopf's `on.event` says neither when a list is complete nor what was deleted during a gap in a watch.
"""

import asyncio
import contextlib
import logging

from finetune_operator.cluster.api import UNAVAILABLE, Api, ResourceType, is_outage
from finetune_operator.cluster.cache import ClusterCache
from finetune_operator.cluster.object_store import Key, key_of

_PERIOD_SECONDS = 300
_PAUSE_SECONDS = 2

logger = logging.getLogger(__name__)


class Resync:
    def __init__(self, api: Api, cache: ClusterCache, namespaces: list[str]) -> None:
        self.complete = asyncio.Event()
        """Set once the cache holds all that existed at the start. Deciding earlier would take absence for deletion."""
        self._api = api
        self._cache = cache
        self._namespaces: list[str | None] = [*namespaces] or [None]
        self._due = asyncio.Event()

    def notice_relist(self) -> None:
        if self.complete.is_set():
            self._due.set()

    async def run(self) -> None:
        for kind in self._cache.stores:
            await self._until_seen(kind)
        self.complete.set()
        logger.info(
            "The caches are filled", extra={"jobs": len(self._cache.jobs), "nodes": len(self._cache.fleet.nodes)}
        )
        while True:
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._due.wait(), _PERIOD_SECONDS)
            await asyncio.sleep(_PAUSE_SECONDS)  # One gap makes every watch list again.
            self._due.clear()
            for kind in self._cache.stores:
                await self._count(kind)
            self._cache.prune()

    async def _until_seen(self, kind: ResourceType) -> None:
        """Counts again when nothing more arrives, since what is awaited may have been deleted meanwhile."""
        store = self._cache.stores[kind]
        awaited, idle_turns = await self._count(kind), 0
        while awaited:
            await asyncio.sleep(_PAUSE_SECONDS / 20)
            unseen = {key: uid for key, uid in awaited.items() if not store.has_seen(key, uid)}
            awaited, idle_turns = unseen, idle_turns + 1 if len(unseen) == len(awaited) else 0
            if idle_turns == 50:
                awaited, idle_turns = await self._count(kind), 0

    async def _count(self, kind: ResourceType) -> dict[Key, str]:
        while True:
            try:
                listed: dict[Key, str] = {}
                for namespace in self._namespaces if kind.namespaced else [None]:
                    listed |= await self._count_in(kind, namespace)
                return listed
            except UNAVAILABLE as error:
                logger.warning("Cannot list %s: %r", kind.plural, error)
                if is_outage(error):
                    self._cache.notice_outage()
                await asyncio.sleep(_PAUSE_SECONDS)

    async def _count_in(self, kind: ResourceType, namespace: str | None) -> dict[Key, str]:
        listed: dict[Key, str] = {}
        version = 0
        async for page in self._api.metadata_pages(kind, namespace):
            listed |= {key_of(item): item["metadata"]["uid"] for item in page.get("items") or ()}
            version = int(page["metadata"]["resourceVersion"])
        self._cache.stores[kind].drop_missing(namespace, listed, version)
        return listed
