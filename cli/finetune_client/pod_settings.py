"""The part of the chart's settings that every user may read."""

from finetune_api import GROUP, PLURAL
from finetune_api.errors import ClusterError
from finetune_api.labels import POD_SETTINGS_ANNOTATION
from finetune_client.cluster import ClusterClient
from finetune_operator.inputs.settings import Settings

_CRD = f"/apis/apiextensions.k8s.io/v1/customresourcedefinitions/{PLURAL}.{GROUP}"


def published_settings(cluster: ClusterClient) -> Settings | None:
    """Returns the settings in the CRD's annotation, or None if the CRD cannot be read or has none."""
    try:
        annotations = cluster.request("GET", _CRD)["metadata"].get("annotations", {})
    except ClusterError as error:
        if error.status not in (403, 404):
            raise
        return None
    text = annotations.get(POD_SETTINGS_ANNOTATION)
    return Settings.model_validate_json(text, extra="ignore") if text else None
