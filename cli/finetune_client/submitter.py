"""Records in a job who submits it. The chart's admission policy refuses any name other than the caller's."""

import logging

from finetune_api.errors import ClusterError
from finetune_api.labels import SUBMITTER_ANNOTATION
from finetune_client.cluster import ClusterClient, Object

logger = logging.getLogger(__name__)

_AUTHENTICATION = "authentication.k8s.io/v1"


def caller_name(cluster: ClusterClient) -> str | None:
    """Returns the user name under which the API server knows the caller, as `kubectl auth whoami` does."""
    review = {"apiVersion": _AUTHENTICATION, "kind": "SelfSubjectReview"}
    try:
        answer = cluster.request("POST", f"/apis/{_AUTHENTICATION}/selfsubjectreviews", review)
    except ClusterError as error:
        if error.status not in (403, 404):
            raise
        # Kubernetes lets every signed-in user ask, but a proxy in front of it may not.
        logger.warning("no submitter is recorded, because the cluster refuses to say who you are (%d)", error.status)
        return None
    return str(answer["status"]["userInfo"]["username"])


def with_submitter(document: Object, name: str | None) -> Object:
    """Returns the job with this submitter or with none, in place of any that a copied manifest names."""
    metadata = dict(document.get("metadata") or {})
    annotations = dict(metadata.pop("annotations", None) or {})
    annotations.pop(SUBMITTER_ANNOTATION, None)
    if name:
        annotations[SUBMITTER_ANNOTATION] = name
    return document | {"metadata": metadata | ({"annotations": annotations} if annotations else {})}
