"""Runs kopf, which keeps the watches open and feeds their events to the cache.

Only kopf's watches are used. Its create, update and timer handlers react to changes of one object, whereas a decision
here depends on pods, Jobs, nodes and claims together. Its indexes are updated only by watch events, whereas the cache
also takes lists and the replies to our own writes.

Its peering needs a CRD of its own and pauses a standby replica's watches. Its Events have random names, so those of one
second are listed out of order. Its probe server has no readiness or metrics, and its built-in logins fall back to
~/.kube/config, which the operator must never use by accident.
"""

import asyncio
import itertools
import logging
from collections.abc import Callable
from typing import Any

import kopf

from finetune_api import API_VERSION
from finetune_operator.cluster.api import EVENTS, PAGE_SIZE, UNAVAILABLE, Api, ResourceType
from finetune_operator.cluster.cache import ClusterCache
from finetune_operator.cluster.object_store import ObjectStore, key_of

logger = logging.getLogger(__name__)


class _NoDiffBase(kopf.AnnotationsDiffBaseStorage):
    """Stops kopf from copying every object to find what changed, which it does even when no handler needs a diff."""

    def build(self, **_: Any) -> kopf.BodyEssence:
        return {}

    def fetch(self, **_: Any) -> None:
        return None


async def watch(
    api: Api, cache: ClusterCache, namespaces: list[str], on_list: Callable[[], None], stop: asyncio.Event
) -> None:
    """Returns when the process is told to stop, or `stop` is set."""
    registry, settings = kopf.OperatorRegistry(), _settings()
    for kind, store in cache.stores.items():
        _subscribe(registry, kind, store, on_list)
        settings.watching.label_selectors[kind.api_version, kind.plural] = kind.label_selector
        settings.watching.field_selectors[kind.api_version, kind.plural] = kind.field_selector

    @kopf.on.login(registry=registry)
    async def login(**_: Any) -> kopf.ConnectionInfo:
        client = api.configuration
        scheme, _space, token = (await api.authorization() or "").partition(" ")
        return kopf.ConnectionInfo(
            server=client.host,
            ca_path=client.ssl_ca_cert,
            insecure=not client.verify_ssl,
            certificate_path=client.cert_file,
            private_key_path=client.key_file,
            scheme=scheme or None,
            token=token or None,
        )

    await kopf.operator(
        registry=registry,
        settings=settings,
        standalone=True,
        clusterwide=not namespaces,
        namespaces=namespaces,
        stop_flag=stop,
    )


def _subscribe(
    registry: kopf.OperatorRegistry, kind: ResourceType, store: ObjectStore, on_list: Callable[[], None]
) -> None:
    @kopf.on.event(kind.api_version, kind.plural, id=kind.plural, registry=registry)
    async def handle(event: Any, **_: Any) -> None:
        body = event["object"]
        store.put(body)
        if event["type"] == "DELETED":
            store.drop(key_of(body), body["metadata"]["uid"])
        elif event["type"] is None and kind != EVENTS:
            # kopf has listed again, so deletions may have been missed. For Events that is routine and harmless.
            on_list()


def _settings() -> kopf.OperatorSettings:
    settings = kopf.OperatorSettings()
    settings.scanning.disabled = True  # It would need the right to watch all CRDs and namespaces.
    settings.posting.enabled = False
    settings.persistence.diffbase_storage = _NoDiffBase()
    settings.queueing.idle_timeout = 0.01  # An idle worker keeps its last object in memory.
    settings.watching.chunk_size = PAGE_SIZE
    settings.watching.server_timeout = 210
    settings.watching.client_timeout = 240
    settings.watching.connect_timeout = 10
    settings.networking.request_timeout = 60
    settings.networking.error_backoffs = itertools.repeat(2)  # Never give up on the API server.
    return settings


async def until_served(api: Api) -> None:
    """Waits for the CRD. kopf looks for it only once, and Helm creates it at the same moment as this pod."""
    while True:
        try:
            groups = (await api.call("GET", "/apis"))["groups"]
            await api.call("GET", f"/apis/{API_VERSION}")
            if any(version["groupVersion"] == API_VERSION for group in groups for version in group["versions"]):
                return
        except UNAVAILABLE as error:
            logger.warning("Waiting for the API server to serve %s: %r", API_VERSION, error)
        await asyncio.sleep(1)
