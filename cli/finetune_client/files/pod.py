"""The short-lived pods through which commands reach files, and the manifest of the one that serves a folder."""

import io
import logging
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta

from finetune_api import labels
from finetune_api.assignment import CLAIMS_FOLDER
from finetune_api.errors import ClusterError, JobError
from finetune_api.reasons import Reason
from finetune_api.spec.pod import PodResources, PodSpec
from finetune_api.uris import parse_uri
from finetune_client.cluster import ClusterClient, Object
from finetune_client.files import messages
from finetune_client.files.exec_stream import ExecStream
from finetune_client.files.folder import Folder
from finetune_client.files.remote_folder import RemoteFolder
from finetune_client.namespace_rules import namespace_rules
from finetune_client.pod_settings import published_settings
from finetune_operator.inputs.defaults import merged_pod
from finetune_operator.inputs.records import ClaimRecord
from finetune_operator.inputs.settings import Settings
from finetune_operator.manifests.admissible import admissible_resources
from finetune_operator.manifests.pod import CONTAINER_SECURITY_CONTEXT, pod_security_context, user_variables

logger = logging.getLogger(__name__)

_CONTAINER = "files"
_COMMAND = ["python", "-m", "finetune_client.files.server", messages.VERSION]
_RESOURCES = {"requests": {"cpu": "50m", "memory": "128Mi"}, "limits": {"cpu": "1", "memory": "1Gi"}}
# A volume may be reachable only from a GPU node.
GPU_TOLERATIONS = [{"key": key, "operator": "Exists"} for key in ("nvidia.com/gpu", "amd.com/gpu")]
_ORDINARY_WAITS = ("ContainerCreating", "PodInitializing", "ErrImagePull")
_START_SECONDS = 600
_POLL_SECONDS = 0.2
_REPORT_WAIT_AFTER_SECONDS = 10
_ENDED_POD_RETENTION = timedelta(minutes=5)
_ENDED = ("Succeeded", "Failed")


@contextmanager
def served_folder(cluster: ClusterClient, uri: str, job_pod: PodSpec, *, writable: bool) -> Iterator[Folder]:
    """Starts a pod that serves `uri`, yields the folder, and deletes the pod afterwards.

    `uri` is a claim's root, or an output that can be reached with the variables and volumes of `job_pod`.
    """
    spec = _pod_spec(uri, job_pod, required_settings(cluster), cluster.namespace, writable=writable)
    spec["containers"][0]["resources"] = admissible_resources(
        _RESOURCES, PodResources(), namespace_rules(cluster), None
    )
    with running_pod(cluster, spec, {}, f"reach {uri}") as name:
        process = ExecStream(cluster, name, _CONTAINER, [*_COMMAND, uri])
        try:
            yield RemoteFolder(process.send, io.BufferedReader(process))
        finally:
            process.finish()


def required_settings(cluster: ClusterClient) -> Settings:
    settings = published_settings(cluster)
    if settings is None:
        raise ClusterError("reaching files needs a newer finetune-operator chart than this cluster has; upgrade it")
    return settings


@contextmanager
def running_pod(
    cluster: ClusterClient, spec: Object, metadata: Object, purpose: str, *, may_end: bool = False
) -> Iterator[str]:
    """Creates a pod, yields its name once it runs, and deletes it after the block.

    With `may_end`, a pod that has already finished is accepted too.
    """
    pods = list(cluster.items(cluster.core.list_namespaced_pod, cluster.namespace))
    for pod in pods:
        if labels.FILE_ACCESS in pod["metadata"].get("labels", {}) and _is_abandoned(pod["status"]):
            _remove(cluster, pod["metadata"]["name"])
    _pin_to_volume_node(cluster, spec, pods)
    name = f"finetune-files-{uuid.uuid4().hex[:8]}"
    own_labels = {labels.FILE_ACCESS: "true", "sidecar.istio.io/inject": "false"}
    metadata = metadata | {"name": name, "labels": metadata.get("labels", {}) | own_labels}
    manifest = {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec}
    logger.info("Starting the pod %s, to %s", name, purpose)
    may_exist = True  # The pod may be created even if the call loses its connection or is interrupted.
    try:
        try:
            cluster.call(cluster.core.create_namespaced_pod, cluster.namespace, manifest)
        except ClusterError as error:
            may_exist = error.transient
            raise
        _wait_until_running(cluster, name, may_end=may_end)
        yield name
    finally:
        if may_exist:
            _remove(cluster, name)


def _is_abandoned(status: Object) -> bool:
    """Returns whether a pod ended long enough ago to delete it. One that just ended may hold an unread answer."""
    states = (entry["state"].get("terminated", {}) for entry in status.get("containerStatuses", ()))
    ends = (datetime.fromisoformat(state["finishedAt"]) for state in states if state.get("finishedAt"))
    return status.get("phase") in _ENDED and all(datetime.now(UTC) - end > _ENDED_POD_RETENTION for end in ends)


def _pod_spec(uri: str, job_pod: PodSpec, settings: Settings, namespace: str, *, writable: bool) -> Object:
    address, pod = parse_uri(uri), merged_pod(job_pod, settings.defaults_in(namespace).pod)
    volumes: list[Object] = [{"name": "finetune-scratch", "emptyDir": {}}]
    mounts: list[Object] = [{"name": "finetune-scratch", "mountPath": "/mnt/finetune/scratch"}]
    variables = [{"name": name, "value": mounts[0]["mountPath"]} for name in ("HOME", "TMPDIR")]
    container: Object = {"env": variables}
    if address.scheme == "pvc":
        volumes.append(
            {"name": "claim", "persistentVolumeClaim": {"claimName": address.root, "readOnly": not writable}}
        )
        mounts.append({"name": "claim", "mountPath": str(CLAIMS_FOLDER / address.root), "readOnly": not writable})
    else:
        volumes += [volume.to_wire() for volume in pod.volumes]
        mounts += [mount.to_wire() | {"readOnly": mount.read_only or not writable} for mount in pod.volume_mounts]
        container = {
            "env": [*user_variables(pod), *variables],
            "envFrom": [source.to_wire() for source in pod.env_from],
        }
    container |= {
        "name": _CONTAINER,
        "image": settings.placement.images.cpu,
        "imagePullPolicy": settings.trainer.image_pull_policy,
        "command": _COMMAND,
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": CONTAINER_SECURITY_CONTEXT,
    }
    return {
        "containers": [container],
        "volumes": volumes,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": 0,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": pod_security_context(settings, namespace),
        "serviceAccountName": pod.service_account_name or "default",
        "imagePullSecrets": [s.to_wire() for s in (*settings.trainer.image_pull_secrets, *pod.image_pull_secrets)],
        "nodeSelector": pod.node_selector,
        "tolerations": [*GPU_TOLERATIONS, *(toleration.to_wire() for toleration in pod.tolerations)],
    }


def _pin_to_volume_node(cluster: ClusterClient, spec: Object, pods: list[Object]) -> None:
    """Pins the pod to the node on which another pod has one of its ReadWriteOnce claims attached, if there is one."""
    for claim in _claims(spec):
        if _read_claim(cluster, claim).shared:
            continue
        users = (pod["spec"] for pod in pods if pod["status"].get("phase") not in _ENDED)
        if user := next((other for other in users if other.get("nodeName") and claim in _claims(other)), None):
            term = {"matchFields": [{"key": "metadata.name", "operator": "In", "values": [user["nodeName"]]}]}
            required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [term]}}
            spec |= {"affinity": {"nodeAffinity": required}, "tolerations": user.get("tolerations", [])}
            spec.pop("nodeSelector", None)


def _claims(spec: Object) -> list[str]:
    sources = (volume.get("persistentVolumeClaim") for volume in spec.get("volumes", ()))
    return [source["claimName"] for source in sources if source]


def _read_claim(cluster: ClusterClient, name: str) -> ClaimRecord:
    try:
        return ClaimRecord.read(
            cluster.call(cluster.core.read_namespaced_persistent_volume_claim, name, cluster.namespace)
        )
    except ClusterError as error:
        if error.status != 404:
            raise
        message = f"the claim {name} does not exist in {cluster.namespace}; check its name, or pass --namespace"
        raise JobError(Reason.CLAIM_NOT_FOUND, message) from error


def _wait_until_running(cluster: ClusterClient, name: str, *, may_end: bool) -> None:
    began, announced = time.monotonic(), None
    while True:
        status = cluster.call(cluster.core.read_namespaced_pod, name, cluster.namespace)["status"]
        state: Object = next((entry["state"] for entry in status.get("containerStatuses", ())), {})
        if "running" in state or (may_end and "terminated" in state):
            return
        conditions = (condition for condition in status.get("conditions", ()) if condition["type"] == "PodScheduled")
        notice = state.get("terminated") or state.get("waiting") or next(conditions, status)
        why = ": ".join(filter(None, (notice.get("reason"), notice.get("message")))) or "it is pending"
        waited = time.monotonic() - began
        cannot_start = status.get("phase") in _ENDED or (state and notice.get("reason") not in _ORDINARY_WAITS)
        if cannot_start or waited > _START_SECONDS:
            raise ClusterError(f"the pod {name} did not start: {why:.800}", 0)
        if waited > _REPORT_WAIT_AFTER_SECONDS and why != announced:
            logger.info("Waiting for the pod: %s", why)
            announced = why
        time.sleep(_POLL_SECONDS)


def _remove(cluster: ClusterClient, name: str) -> None:
    try:
        cluster.call(cluster.core.delete_namespaced_pod, name, cluster.namespace)
    except ClusterError as error:
        if error.status != 404:
            logger.warning("could not remove the pod %s; if it exists, it ends by itself: %s", name, error)
