"""Reads the planner's inputs from a live cluster, or from a saved list of nodes."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import yaml
from pydantic import ValidationError

from finetune_api.errors import ClusterError, JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_cli.output import print_warning
from finetune_client.cluster import ClusterClient, Object
from finetune_operator.inputs.records import ClaimRecord, node_terms
from finetune_operator.inputs.settings import Settings
from finetune_operator.manifests.volumes import all_claims, output_capacity
from finetune_operator.placement import Fleet, PlacementSettings
from finetune_operator.placement.queues import Queue, Queues

MAX_NODES_FILE_BYTES = 256 * 2**20
_OPERATOR_LABEL = "app.kubernetes.io/name=finetune-operator"
_UNFINISHED_PODS = "status.phase!=Succeeded,status.phase!=Failed"
_SETTINGS_KEY = "settings.json"
_DRA = "resource.k8s.io", ("v1",)
_KUEUE = "kueue.x-k8s.io", ("v1beta2", "v1beta1")


def fleet_from_file(path: Path) -> Fleet:
    fleet = Fleet(PlacementSettings())
    try:
        if path.stat().st_size > MAX_NODES_FILE_BYTES:
            raise JobError(Reason.INVALID_SPEC, f"{path} is larger than {MAX_NODES_FILE_BYTES // 2**20} MiB")
        loader = yaml.CSafeLoader if yaml.__with_libyaml__ else yaml.SafeLoader
        for document in filter(None, yaml.load_all(path.read_bytes(), loader)):
            items = document.get("items", [document])  # A document is either a List or a single object.
            for item in items or ():
                _put(item, fleet, path)
    except OSError as error:
        raise JobError(Reason.INVALID_SPEC, f"cannot read {path}: {error.strerror}") from error
    except (yaml.YAMLError, KeyError, TypeError, AttributeError, ValueError) as error:
        message = (
            f"{path} is not the output of `kubectl get nodes,resourceslices -o yaml` ({type(error).__name__}: {error})"
        )
        raise JobError(Reason.INVALID_SPEC, message) from error
    return fleet


def _put(item: Object, fleet: Fleet, path: Path) -> None:
    match item.get("kind", "Node"):
        case "Node":
            fleet.put_node(item)
        case "ResourceSlice":
            fleet.put_slice(item)
        case "ResourceClaim":
            fleet.put_device_claim(f"{item['metadata'].get('namespace')}/{item['metadata']['name']}", item)
        case "DeviceClass":
            pass  # It is often saved with the slices, but the drivers' classes are known.
        case kind:
            message = f"{path} holds a {kind}, where --nodes takes Nodes, ResourceSlices and ResourceClaims"
            raise JobError(Reason.INVALID_SPEC, message)


def fleet_from_cluster(cluster: ClusterClient, settings: Settings) -> Fleet:
    fleet = Fleet(settings.placement)
    for node in cluster.items(cluster.core.list_node):
        fleet.put_node(node)
    with _if_allowed("list all pods, so every GPU counts as free"):
        for pod in cluster.items(cluster.core.list_pod_for_all_namespaces, field_selector=_UNFINISHED_PODS):
            fleet.put_pod(pod)
    with _if_allowed("list ResourceSlices, so GPUs that only DRA offers are not seen"):
        for resource_slice in cluster.optional_items(*_DRA, "resourceslices"):
            fleet.put_slice(resource_slice)
    if any(pool.kind.claim for pool in fleet.pools):
        with _if_allowed("list all ResourceClaims, so every GPU that DRA offers counts as free"):
            for claim in cluster.optional_items(*_DRA, "resourceclaims"):
                fleet.put_device_claim(claim["metadata"]["uid"], claim)
    return fleet


def find_queue(cluster: ClusterClient, name: str | None) -> Queue | None:
    """Returns the Kueue queue `name`, or the namespace's default queue if no name is given."""
    queues = Queues()
    try:
        for plural in ("localqueues", "clusterqueues", "resourceflavors"):
            for item in cluster.optional_items(*_KUEUE, plural, here=plural == "localqueues"):
                queues.put(item)
    except ClusterError as error:
        # The API server checks authorization before it looks for the API, so a 403 does not even mean that Kueue is
        # installed.
        if error.status != 403:
            raise
    queue = queues.find(cluster.namespace, name)
    if name and queue is None:
        print_warning(f"the queue {name} does not exist or you may not read it, so the plan ignores its quota")
    return queue


class StorageLimits(NamedTuple):
    """How a job's claims limit the nodes that it can run on, and the size of its output."""

    volumes: list[list[Object]]
    """The node affinity terms of each bound volume."""
    single_node_claim: str | None
    output_capacity: int | None


def storage_limits(cluster: ClusterClient, spec: FineTuneJobSpec) -> StorageLimits:
    volumes: list[list[Object]] = []
    single_node_claim = capacity = None
    with _if_allowed("read the job's claims and volumes, so the plan ignores which nodes can mount them"):
        claims = _existing_claims(cluster, set(all_claims(spec)))
        single_node_claim = next((claim.name for claim in claims if not claim.shared), None)
        capacity = output_capacity(spec, claims)
        for name in (claim.volume for claim in claims if claim.volume):
            if terms := node_terms(cluster.call(cluster.core.read_persistent_volume, name)):
                volumes.append(terms)
    return StorageLimits(volumes, single_node_claim, capacity)


def _existing_claims(cluster: ClusterClient, names: set[str]) -> list[ClaimRecord]:
    if not names:
        return []
    bodies = cluster.items(cluster.core.list_namespaced_persistent_volume_claim, cluster.namespace)
    claims = [ClaimRecord.read(body) for body in bodies if body["metadata"]["name"] in names]
    for name in sorted(names - {claim.name for claim in claims}):
        print_warning(f"the claim {name} does not exist in {cluster.namespace}; the job would wait for it")
    return claims


def operator_settings(cluster: ClusterClient) -> Settings:
    with _if_allowed("read the operator's settings, so the chart's defaults are used"):
        for config_map in cluster.items(
            cluster.core.list_config_map_for_all_namespaces, label_selector=_OPERATOR_LABEL
        ):
            if text := (config_map.get("data") or {}).get(_SETTINGS_KEY):
                try:
                    return Settings.model_validate_json(text, extra="ignore")
                except ValidationError:
                    name = "{namespace}/{name}".format(**config_map["metadata"])
                    print_warning(f"the ConfigMap {name} holds no settings that this version understands")
        print_warning("no operator was found in the cluster, so the chart's defaults are used")
    return Settings()


@contextmanager
def _if_allowed(consequence: str) -> Iterator[None]:
    """Turns a 403 into a warning. Most users may not read the whole cluster, and a partial plan is still useful."""
    try:
        yield
    except ClusterError as error:
        if error.status != 403:
            raise
        print_warning(f"you may not {consequence}")
