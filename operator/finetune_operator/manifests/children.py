"""The prepare pod, a publish pod, and the Indexed Job and headless Service of a training attempt."""

from typing import Any

from finetune_api import labels
from finetune_api.assignment import Assignment, Publication
from finetune_api.plan import Plan, PodPlacement
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import Stage
from finetune_operator.inputs.namespace_rules import NamespaceRules
from finetune_operator.inputs.records import (
    ADDRESS_ANNOTATION,
    KUEUE_PREFIX,
    KUEUE_QUEUE,
    PLAN_ANNOTATION,
    PROVISIONING_PREFIX,
    REQUEST_ANNOTATION,
    STOP_ANNOTATION,
    Body,
    JobRecord,
    with_prefix,
)
from finetune_operator.inputs.settings import USUAL_GRACE_SECONDS, Settings
from finetune_operator.manifests.device_claims import DeviceClaim, attach
from finetune_operator.manifests.names import attempt_labels, attempt_name, base_name, job_labels, owned
from finetune_operator.manifests.network import INTERFACE_ANNOTATIONS, with_network
from finetune_operator.manifests.pod import (
    PROGRESS_PORT,
    assignment_for,
    inherited_labels,
    pod_metadata,
    pod_spec,
    prepare_pod_spec,
    train_resources,
)
from finetune_operator.manifests.volumes import ANNOTATIONS_MOUNT, ANNOTATIONS_VOLUME
from finetune_operator.placement.flavors import UNCONSTRAINED_TOPOLOGY, asks_for_topology
from finetune_operator.placement.selectors import HOSTNAME_LABEL

VOLCANO = "volcano"


def _assignment(job: JobRecord, spec: FineTuneJobSpec, number: int, grace: int | None, **fields: Any) -> Assignment:
    grace = grace or USUAL_GRACE_SECONDS
    submitter = job.status.submitter
    return assignment_for(job.name, job.uid, spec, submitter=submitter, attempt=number, grace_seconds=grace, **fields)


def single_pod(
    job: JobRecord,
    spec: FineTuneJobSpec,
    number: int,
    placement: PodPlacement,
    settings: Settings,
    rules: NamespaceRules,
    publication: Publication | None = None,
) -> Body:
    """Returns the prepare pod or, with `publication`, a publish pod. Neither has GPUs."""
    stage: Stage = "publish" if publication else "prepare"
    metadata = pod_metadata(job, spec.pod, attempt_labels(job, stage, number))
    metadata["annotations"] = without_trainer_keys(metadata["annotations"])
    if publication:
        metadata["annotations"] |= {ADDRESS_ANNOTATION: publication.uri, REQUEST_ANNOTATION: job.publish_request}
    overwritable = [address for address in spec.output.publish or () if address in job.overwritable]
    grace = settings.timing.grace_period
    assignment = _assignment(job, spec, number, grace, publication=publication, overwritable=overwritable)
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | owned(job, attempt_name(job, stage, number)),
        "spec": prepare_pod_spec(spec, assignment, placement, settings, job.namespace, rules),
    }


def without_trainer_keys(metadata: dict[str, str]) -> dict[str, str]:
    """Drops the labels or annotations for topology, queue and network, which apply only to the trainer pods."""
    for_trainers = (KUEUE_PREFIX, PROVISIONING_PREFIX, *INTERFACE_ANNOTATIONS)
    return {key: value for key, value in metadata.items() if not key.startswith(for_trainers)}


def service(job: JobRecord) -> Body:
    return {
        "apiVersion": "v1",
        "kind": "Service",
        "metadata": owned(job, base_name(job)) | {"labels": job_labels(job)},
        "spec": {
            "clusterIP": "None",
            "publishNotReadyAddresses": True,  # The ranks must find each other before any is ready.
            "selector": {labels.JOB_UID: job.uid, labels.STAGE: "train"},
            "ports": [{"name": "progress", "port": PROGRESS_PORT}],
        },
    }


def training_job(
    job: JobRecord, spec: FineTuneJobSpec, number: int, plan: Plan, settings: Settings, claims: list[DeviceClaim]
) -> Body:
    spec = spec.model_copy(update={"pod": with_network(spec.pod, plan, settings)})
    name = attempt_name(job, "train", number)
    own_labels = attempt_labels(job, "train", number)
    queue_labels = job.queue_labels
    # The plan is stored on the Job, so that an operator that dies before it writes the status can adopt the attempt.
    annotations = {PLAN_ANNOTATION: plan.model_dump_json(exclude_none=True)}
    annotations |= job.provisioning_annotations | with_prefix(PROVISIONING_PREFIX, spec.pod.annotations)
    if spec.pod.scheduler_name == VOLCANO:
        annotations["scheduling.volcano.sh/group-min-member"] = str(plan.nodes)
    metadata = {"labels": inherited_labels(job) | queue_labels | own_labels, "annotations": annotations}
    template = {
        "metadata": pod_metadata(job, spec.pod, own_labels),
        "spec": _trainer_pod(job, spec, number, plan, settings),
    }
    template["metadata"]["annotations"][STOP_ANNOTATION] = ""
    attach(claims, template["spec"])
    if plan.pod.topology_aware and not asks_for_topology(spec.pod):
        # In a queue that also has other flavors, Kueue gives a topology-aware one only to pods that ask for it.
        template["metadata"]["annotations"][UNCONSTRAINED_TOPOLOGY] = "true"
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": owned(job, name) | metadata,
        "spec": {
            "completionMode": "Indexed",
            "completions": plan.nodes,
            "parallelism": plan.nodes,
            "suspend": KUEUE_QUEUE in queue_labels,
            # torchrun cannot take in a replaced pod, so losing any pod ends the Job and the operator starts the next.
            "backoffLimit": 0,
            "podFailurePolicy": {
                "rules": [{"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget", "status": "True"}]}]
            },
            "template": template,
        },
    }


def _trainer_pod(job: JobRecord, spec: FineTuneJobSpec, number: int, plan: Plan, settings: Settings) -> Body:
    # A single pod has its rendezvous on loopback, and so does not depend on DNS.
    first_pod = f"{attempt_name(job, 'train', number)}-0.{base_name(job)}" if plan.nodes > 1 else "127.0.0.1"
    assignment = _assignment(
        job,
        spec,
        number,
        plan.pod.grace_seconds,
        plan=plan.model_copy(update={"pod": PodPlacement()}),  # The trainer has no use for where its pod goes.
        master_address=first_pod,
        progress_port=PROGRESS_PORT,
        train_on_cpu=settings.trainer.train_on_cpu,
    )
    assert plan.image, "a plan for a cluster names its image"
    resources = train_resources(spec.pod.resources, plan, plan.pod)
    pod = pod_spec(spec, assignment, plan.image, plan.pod, resources, settings, job.namespace)
    pod["subdomain"] = base_name(job)
    pod["volumes"].append(ANNOTATIONS_VOLUME)
    pod["containers"][0]["volumeMounts"].append(ANNOTATIONS_MOUNT)
    if spec.pod.scheduler_name:
        pod["schedulerName"] = spec.pod.scheduler_name
    # Kueue's topology-aware scheduling may put two small pods on one node, where anti-affinity would block the second.
    if plan.nodes > 1 and not (plan.pod.topology_aware or asks_for_topology(spec.pod)):
        pod["affinity"]["podAntiAffinity"] = _peer_affinity_terms(job, number, [HOSTNAME_LABEL])
    if plan.pod.shared_labels:
        pod["affinity"]["podAffinity"] = _peer_affinity_terms(job, number, plan.pod.shared_labels)
    return pod


def _peer_affinity_terms(job: JobRecord, number: int, node_labels: list[str]) -> Body:
    peers = {"matchLabels": {labels.JOB_UID: job.uid, labels.STAGE: "train", labels.ATTEMPT: str(number)}}
    terms = [{"labelSelector": peers, "topologyKey": key} for key in node_labels]
    return {"requiredDuringSchedulingIgnoredDuringExecution": terms}
