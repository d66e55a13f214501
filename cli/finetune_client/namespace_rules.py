"""Reads the ResourceQuotas and LimitRanges of the client's namespace."""

from collections.abc import Callable
from typing import Any

from finetune_api.errors import ClusterError
from finetune_client.cluster import ClusterClient, Object
from finetune_operator.inputs.namespace_rules import NamespaceRules


def namespace_rules(cluster: ClusterClient) -> NamespaceRules:
    """Returns the namespace's ResourceQuotas and LimitRanges, which Kubernetes' `view` role may read.

    A kind that the user may not list counts as empty. The API server's refusal then says what a pod lacks.
    """

    def listed(method: Callable[..., Any]) -> list[Object]:
        try:
            return list(cluster.items(method, cluster.namespace))
        except ClusterError as error:
            if error.status != 403:
                raise
            return []

    core = cluster.core
    return NamespaceRules.read(listed(core.list_namespaced_resource_quota), listed(core.list_namespaced_limit_range))
