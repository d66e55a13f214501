"""Finds out which of the optional APIs the cluster serves: DRA, NVIDIA's ComputeDomains and Kueue."""

import asyncio
import logging
from dataclasses import replace

from finetune_operator.cluster.api import (
    CLUSTER_QUEUES,
    COMPUTE_DOMAINS,
    FLAVORS,
    LOCAL_QUEUES,
    RESOURCE_CLAIMS,
    RESOURCE_SLICES,
    UNAVAILABLE,
    WORKLOADS,
    Api,
    ResourceType,
)

_KUEUE = (LOCAL_QUEUES, CLUSTER_QUEUES, FLAVORS, WORKLOADS)
# Of the versions of one kind, the first that is served is used. Kueue has served v1beta2 since 0.15.
OPTIONAL = (
    RESOURCE_SLICES,
    RESOURCE_CLAIMS,
    COMPUTE_DOMAINS,
    *_KUEUE,
    *(replace(kind, api_version="kueue.x-k8s.io/v1beta1") for kind in _KUEUE),
)
_RETRY_SECONDS = 2
_PERIOD_SECONDS = 30

logger = logging.getLogger(__name__)


async def served_kinds(api: Api) -> list[ResourceType]:
    """Returns the optional kinds that the cluster serves, retrying until the API server answers."""
    while True:
        try:
            return await _served_kinds(api)
        except UNAVAILABLE as error:
            logger.warning("Cannot list the cluster's APIs: %r", error)
            await asyncio.sleep(_RETRY_SECONDS)


async def _served_kinds(api: Api) -> list[ResourceType]:
    groups = (await api.call("GET", "/apis"))["groups"]
    versions = {version["groupVersion"] for group in groups for version in group["versions"]}
    plurals = {}
    for version in versions & {kind.api_version for kind in OPTIONAL}:
        plurals[version] = {resource["name"] for resource in (await api.call("GET", f"/apis/{version}"))["resources"]}
    served: dict[str, ResourceType] = {}
    for kind in OPTIONAL:
        if kind.plural in plurals.get(kind.api_version, ()):
            served.setdefault(kind.name, kind)
    return list(served.values())


async def until_changed(api: Api, known: list[ResourceType]) -> None:
    """Returns when an optional API has been installed or removed.

    The operator then has to restart, because kopf looks for its kinds only once.
    """
    differences = 0
    # An API server that has just started lists its custom resources a moment late, so one difference is not enough.
    while differences < 2:
        await asyncio.sleep(_RETRY_SECONDS * 5 if differences else _PERIOD_SECONDS)
        differences = differences + 1 if await served_kinds(api) != known else 0
    logger.info("Kueue or a DRA API was installed or removed; restarting to watch the new set of APIs")
