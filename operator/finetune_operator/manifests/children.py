"""The prepare pod, and the Indexed Job and headless Service of a training attempt."""

import hashlib
import re
from typing import Any

from finetune_api import API_VERSION, KIND, labels
from finetune_api.assignment import Assignment
from finetune_api.plan import Plan, PodPlacement
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.pod import PodSpec
from finetune_api.status import Stage
from finetune_operator.inputs.records import KUEUE_PREFIX, KUEUE_QUEUE, PLAN_ANNOTATION, Body, JobRecord
from finetune_operator.inputs.settings import Settings
from finetune_operator.manifests.pod import PROGRESS_PORT, pod_metadata, pod_spec
from finetune_operator.manifests.volumes import IMAGE_ID_MOUNT, IMAGE_ID_VOLUME, claim_folders, config_map_folders

VOLCANO = "volcano"
_STEM_LENGTH = 40  # This leaves room for the hash, the attempt and the pod's index in a 63-character host name.


def base_name(job: JobRecord) -> str:
    """A DNS label. The hash of the UID keeps jobs apart whose names start alike, or that reuse a name."""
    stem = job.name.replace(".", "-")
    if not stem[0].isalpha():
        stem = f"ftj-{stem}"
    stem = stem[:_STEM_LENGTH].rstrip("-")
    return f"{stem}-{hashlib.sha256(job.uid.encode()).hexdigest()[:6]}"


def attempt_name(job: JobRecord, stage: Stage, number: int) -> str:
    return f"{base_name(job)}-prepare-{number}" if stage == "prepare" else f"{base_name(job)}-{number}"


def job_labels(job: JobRecord) -> dict[str, str]:
    return {
        "app.kubernetes.io/managed-by": "finetune-operator",
        labels.JOB_NAME: re.sub(r"[-.]+$", "", job.name[:63]),
        labels.JOB_UID: job.uid,
    }


def attempt_labels(job: JobRecord, stage: Stage, number: int) -> dict[str, str]:
    return job_labels(job) | {labels.STAGE: stage, labels.ATTEMPT: str(number)}


def owned(job: JobRecord, name: str) -> Body:
    """The metadata of an object that is garbage-collected with the job."""
    owner = {"apiVersion": API_VERSION, "kind": KIND, "name": job.name, "uid": job.uid}
    return {
        "name": name,
        "namespace": job.namespace,
        "ownerReferences": [owner | {"controller": True, "blockOwnerDeletion": True}],
    }


def _assignment(job: JobRecord, spec: FineTuneJobSpec, number: int, settings: Settings, **training: Any) -> Assignment:
    return Assignment(
        name=job.name,
        spec=spec.model_copy(update={"pod": PodSpec()}),
        owner=job.uid,
        attempt=number,
        claims=claim_folders(spec),
        config_maps=config_map_folders(spec),
        grace_seconds=settings.timing.grace_period,
        **training,
    )


def prepare_pod(
    job: JobRecord, spec: FineTuneJobSpec, number: int, image: str, placement: PodPlacement, settings: Settings
) -> Body:
    metadata = pod_metadata(spec.pod, attempt_labels(job, "prepare", number))
    # Topology and queue annotations describe the gang of trainers, not this pod.
    metadata["annotations"] = {k: v for k, v in spec.pod.annotations.items() if not k.startswith(KUEUE_PREFIX)}
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": metadata | owned(job, attempt_name(job, "prepare", number)),
        "spec": pod_spec(spec, _assignment(job, spec, number, settings), image, placement, settings),
    }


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


def training_job(job: JobRecord, spec: FineTuneJobSpec, number: int, plan: Plan, settings: Settings) -> Body:
    name = attempt_name(job, "train", number)
    own_labels = attempt_labels(job, "train", number)
    queue_labels = job.queue_labels | {k: v for k, v in spec.pod.labels.items() if k.startswith(KUEUE_PREFIX)}
    # With the plan on the Job, an operator that dies before it has written the status can pick the attempt up.
    annotations = {PLAN_ANNOTATION: plan.model_dump_json(exclude_none=True)}
    if spec.pod.scheduler_name == VOLCANO:
        annotations["scheduling.volcano.sh/group-min-member"] = str(plan.nodes)
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": owned(job, name) | {"labels": queue_labels | own_labels, "annotations": annotations},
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
            "template": {
                "metadata": pod_metadata(spec.pod, own_labels),
                "spec": _trainer_pod(job, spec, number, plan, settings),
            },
        },
    }


def _trainer_pod(job: JobRecord, spec: FineTuneJobSpec, number: int, plan: Plan, settings: Settings) -> Body:
    # A single pod has its rendezvous on loopback, and so does not depend on DNS.
    first_pod = f"{attempt_name(job, 'train', number)}-0.{base_name(job)}" if plan.nodes > 1 else "127.0.0.1"
    assignment = _assignment(
        job,
        spec,
        number,
        settings,
        plan=plan,
        master_address=first_pod,
        progress_port=PROGRESS_PORT,
        train_on_cpu=settings.trainer.train_on_cpu,
    )
    assert plan.image, "a plan for a cluster names its image"
    pod = pod_spec(spec, assignment, plan.image, plan.pod, settings)
    pod["subdomain"] = base_name(job)
    pod["volumes"].append(IMAGE_ID_VOLUME)
    pod["containers"][0]["volumeMounts"].append(IMAGE_ID_MOUNT)
    if spec.pod.scheduler_name:
        pod["schedulerName"] = spec.pod.scheduler_name
    if plan.nodes > 1:
        peers = {"matchLabels": {labels.JOB_UID: job.uid, labels.STAGE: "train", labels.ATTEMPT: str(number)}}
        one_per_node = [{"labelSelector": peers, "topologyKey": "kubernetes.io/hostname"}]
        pod["affinity"]["podAntiAffinity"] = {"requiredDuringSchedulingIgnoredDuringExecution": one_per_node}
    return pod
