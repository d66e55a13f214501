"""Reads a namespace's ResourceQuotas and LimitRanges.

They are listed when they are needed and not watched, because a watch that is forbidden would stop the whole operator.
"""

import logging

from finetune_operator.cluster.api import LIMIT_RANGES, QUOTAS, Api, ApiError, ResourceType
from finetune_operator.inputs.namespace_rules import NamespaceRules
from finetune_operator.inputs.records import Body

logger = logging.getLogger(__name__)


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
