"""Reads a namespace's ResourceQuotas and LimitRanges.

They are listed when they are needed and not watched, because a watch that is forbidden would stop the whole operator.
"""

import logging
import time

from finetune_operator.cluster.api import LIMIT_RANGES, QUOTAS, Api, ApiError, ResourceType
from finetune_operator.inputs.namespace_rules import NamespaceRules
from finetune_operator.inputs.records import Body

_KEEP_SECONDS = 1

logger = logging.getLogger(__name__)


class RecentRules:
    """Keeps what was read for a second, so that a burst of jobs in one namespace does not repeat the lists."""

    def __init__(self, api: Api) -> None:
        self._api = api
        self._known: dict[str, tuple[float, NamespaceRules]] = {}

    def get(self, namespace: str) -> NamespaceRules | None:
        expiry, rules = self._known.get(namespace, (0, None))
        return rules if time.monotonic() < expiry else None

    async def read(self, namespace: str) -> NamespaceRules:
        rules, now = await read_rules(self._api, namespace), time.monotonic()
        self._known = {name: entry for name, entry in self._known.items() if now < entry[0]}
        self._known[namespace] = now + _KEEP_SECONDS, rules
        return rules


async def read_rules(api: Api, namespace: str) -> NamespaceRules:
    return NamespaceRules.read(await _list(api, QUOTAS, namespace), await _list(api, LIMIT_RANGES, namespace))


async def _list(api: Api, kind: ResourceType, namespace: str) -> list[Body]:
    try:
        return (await api.call("GET", kind.path(namespace))).get("items") or []
    except ApiError as error:
        if error.code != 403:
            raise
        logger.warning("May not list %s, so pods get no limits for them", kind.plural, extra={"namespace": namespace})
        return []
