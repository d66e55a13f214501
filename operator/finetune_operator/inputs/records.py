"""Compact records of API objects, with only what decisions need."""

import logging
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from typing import Any, Self

from pydantic import ValidationError

from finetune_api import GROUP, labels
from finetune_api.named_models import awaited_jobs
from finetune_api.outcome import Outcome
from finetune_api.plan import Plan
from finetune_api.publishing import overwritable_addresses, publish_request
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.status import FineTuneJobStatus, Phase, Stage
from finetune_operator.inputs.defaults import JobDefaults, with_defaults
from finetune_operator.inputs.parents import with_parent
from finetune_operator.inputs.pod_reports import read_report
from finetune_operator.placement.quantities import parse_quantity

Body = dict[str, Any]

PLAN_ANNOTATION = f"{GROUP}/plan"
IMAGE_ANNOTATION = f"{GROUP}/image-id"
ADDRESS_ANNOTATION = f"{GROUP}/address"
REQUEST_ANNOTATION = f"{GROUP}/request"
POD_STAGES = ("prepare", "publish")
"""The stages in which an attempt is a single pod, and not a Job."""
STOP_ANNOTATION = f"{GROUP}/stop"
KUEUE_PREFIX = "kueue.x-k8s.io/"
KUEUE_QUEUE = f"{KUEUE_PREFIX}queue-name"
PROVISIONING_PREFIX = f"provreq.{KUEUE_PREFIX}"
CLAIM_NOT_CREATED = "FailedResourceClaimCreation"
"""The reason of the Event about a pod whose ResourceClaim was refused, as by a quota on devices."""

logger = logging.getLogger(__name__)


def controller_uid(body: Body) -> str | None:
    owners = body["metadata"].get("ownerReferences", ())
    return next((owner["uid"] for owner in owners if owner.get("controller")), None)


def with_prefix(prefix: str, entries: dict[str, str]) -> dict[str, str]:
    return {key: value for key, value in entries.items() if key.startswith(prefix)}


def _conditions(body: Body, value: str) -> dict[str, Body]:
    listed = body.get("status", {}).get("conditions") or ()
    return {condition["type"]: condition for condition in listed if condition["status"] == value}


def _read_status(job: Body) -> FineTuneJobStatus:
    """Parses the status, which a newer operator may have written. Unreadable fields are dropped, never the job."""
    status = job.get("status", {})
    try:
        return FineTuneJobStatus.model_validate(status, extra="ignore")
    except ValidationError as error:
        unreadable = {str(problem["loc"][0]) for problem in error.errors()}
    about = {"namespace": job["metadata"]["namespace"], "job": job["metadata"]["name"]}
    logger.warning("Ignoring status fields that this version cannot read: %s", sorted(unreadable), extra=about)
    readable = {name: value for name, value in status.items() if name not in unreadable}
    return FineTuneJobStatus.model_validate(readable, extra="ignore")


@dataclass(frozen=True, slots=True)
class SubmitterClaim:
    """The name in a job's submitter annotation, and when the job was created."""

    name: str
    made_at: datetime

    @classmethod
    def read(cls, metadata: Body) -> Self | None:
        name = metadata.get("annotations", {}).get(labels.SUBMITTER_ANNOTATION)
        return cls(name, datetime.fromisoformat(metadata["creationTimestamp"])) if name else None


@dataclass(frozen=True, slots=True)
class JobRecord:
    """A FineTuneJob."""

    namespace: str
    name: str
    uid: str
    resource_version: str
    generation: int
    deleting: bool
    labels: dict[str, str]
    provisioning_annotations: dict[str, str]
    """Parameters for Kueue's ProvisioningRequest."""
    submitter_claim: SubmitterClaim | None
    publish_request: str
    overwritable: tuple[str, ...]
    spec: FineTuneJobSpec | ValidationError
    status: FineTuneJobStatus

    @classmethod
    def read(cls, body: Body) -> Self:
        metadata = body["metadata"]
        spec: FineTuneJobSpec | ValidationError
        try:
            # During an upgrade the CRD is newer than this code, and fills in defaults for fields that it lacks.
            spec = FineTuneJobSpec.model_validate(body["spec"], extra="ignore")
        except ValidationError as error:
            spec = error
        return cls(
            namespace=metadata["namespace"],
            name=metadata["name"],
            uid=metadata["uid"],
            resource_version=metadata["resourceVersion"],
            generation=metadata["generation"],
            deleting="deletionTimestamp" in metadata,
            labels=metadata.get("labels", {}),
            provisioning_annotations=with_prefix(PROVISIONING_PREFIX, metadata.get("annotations", {})),
            submitter_claim=SubmitterClaim.read(metadata),
            publish_request=publish_request(metadata),
            overwritable=overwritable_addresses(metadata),
            spec=spec,
            status=_read_status(body),
        )

    def with_defaults(self, defaults: JobDefaults) -> Self:
        """Returns the job with the chart's defaults applied. They are never written to the stored object."""
        if not isinstance(self.spec, FineTuneJobSpec):
            return self
        # The prepared data is found by a key that includes the cache, so a job keeps the cache that it began with.
        cache_uri = self.status.model_cache_uri if self.status.attempt else defaults.cache_uri
        job_labels = self.labels
        if defaults.queue:
            job_labels = {KUEUE_QUEUE: defaults.queue} | job_labels
        spec = with_defaults(self.spec, defaults.pod, cache_uri)
        return replace(self, labels=job_labels, spec=with_parent(spec, self.status))

    @property
    def awaited_jobs(self) -> dict[str, str]:
        """The jobs whose results this one needs, by the field that names each, until their outputs are known."""
        return awaited_jobs(self.spec) if isinstance(self.spec, FineTuneJobSpec) else {}

    @property
    def addresses_to_publish(self) -> list[str]:
        if self.status.phase == Phase.FAILED or not isinstance(self.spec, FineTuneJobSpec):
            return []
        return self.status.addresses_to_publish(self.spec.output.publish or (), self.publish_request)

    @property
    def queue_labels(self) -> dict[str, str]:
        pod_labels = self.spec.pod.labels if isinstance(self.spec, FineTuneJobSpec) else {}
        return with_prefix(KUEUE_PREFIX, self.labels | pod_labels)

    @property
    def log_fields(self) -> dict[str, str]:
        return {"namespace": self.namespace, "job": self.name}


@dataclass(frozen=True, slots=True)
class Child:
    """The child object of one attempt: the prepare pod, the trainer pods' Job or a publish pod."""

    stage: Stage
    number: int
    name: str
    uid: str
    created_at: datetime
    plan_json: str | None = None
    deleting: bool = False
    queued: bool = False
    """Whether Kueue decides when the Job runs."""
    suspended: bool = False
    finishing: bool = False
    """Whether the Job controller has decided that the Job has failed or is complete."""
    started_at: datetime | None = None
    """When the Job was last resumed, or else started."""
    address: str = ""
    request: str = ""
    """A publish pod's address and request are kept on it, so that an operator that restarts can adopt it."""

    @classmethod
    def read(cls, body: Body) -> Self:
        metadata = body["metadata"]
        started = body.get("status", {}).get("startTime") if body["kind"] == "Job" else None
        annotations = metadata.get("annotations", {})
        return cls(
            stage="train" if body["kind"] == "Job" else metadata["labels"][labels.STAGE],
            number=int(metadata["labels"][labels.ATTEMPT]),
            name=metadata["name"],
            uid=metadata["uid"],
            created_at=datetime.fromisoformat(metadata["creationTimestamp"]),
            plan_json=annotations.get(PLAN_ANNOTATION) if body["kind"] == "Job" else None,
            deleting="deletionTimestamp" in metadata,
            queued=KUEUE_QUEUE in metadata["labels"],
            suspended=body["spec"].get("suspend", False),
            finishing=bool(_conditions(body, "True").keys() & {"FailureTarget", "Failed", "Complete"}),
            started_at=datetime.fromisoformat(started) if started else None,
            address=annotations.get(ADDRESS_ANNOTATION, ""),
            request=annotations.get(REQUEST_ANNOTATION, ""),
        )

    @property
    def is_live_in_kueue(self) -> bool:
        """Whether Kueue manages the Job and it is still live, so that it must be kept when its pods go.

        Kueue keeps a Job's place in the queue, backoff and time limit only as long as the Job exists.
        """
        return self.queued and not self.finishing and not self.deleting

    @property
    def plan(self) -> Plan | None:
        return read_report(Plan, self.plan_json) if self.plan_json else None


@dataclass(frozen=True, slots=True)
class Notice:
    """The reason and message of a Kubernetes condition, container state or Event."""

    reason: str
    message: str

    @classmethod
    def read(cls, source: Body | None) -> Self | None:
        return cls(source.get("reason") or "", source.get("message") or "") if source else None


@dataclass(frozen=True, slots=True)
class ContainerExit:
    code: int
    notice: Notice
    finished_at: datetime | None
    outcome: Outcome | None

    @classmethod
    def read(cls, state: Body) -> Self:
        message, finished = state.get("message", ""), state.get("finishedAt")
        return cls(
            code=state["exitCode"],
            notice=Notice(state.get("reason", ""), message),
            finished_at=datetime.fromisoformat(finished) if finished else None,
            outcome=read_report(Outcome, message),
        )


@dataclass(frozen=True, slots=True)
class PodRecord:
    """A prepare, trainer or publish pod."""

    name: str
    uid: str
    attempt_uid: str | None
    index: int = 0
    node: str | None = None
    placed_at: datetime | None = None
    address: str | None = None
    running: bool = False
    ended: bool = False
    exit: ContainerExit | None = None
    waiting: Notice | None = None
    unscheduled: Notice | None = None
    disruption: Notice | None = None
    deleted_at: datetime | None = None
    grace_seconds: int | None = None
    unannotated_image_id: str | None = None
    """The digest of the running image, or None once the pod's annotation holds it."""
    stop_annotation: str | None = None
    device_claims: tuple[str, ...] = ()
    """The names of its ResourceClaims."""
    gone: bool = False
    """Whether the pod no longer exists. Its record is kept for a while, to tell why its attempt ended."""

    @classmethod
    def read(cls, body: Body) -> Self:
        metadata, status = body["metadata"], body.get("status", {})
        containers = {entry["name"]: entry for entry in status.get("containerStatuses", ())}
        container = containers.get(labels.CONTAINER, {})
        state = container.get("state", {})
        image = container.get("imageID") or None
        annotations = metadata.get("annotations", {})
        # When the kubelet evicts or rejects a pod, it says why in status.reason and not in a condition.
        by_kubelet = status if status.get("phase") == "Failed" and status.get("reason") else None
        placed = _conditions(body, "True").get("PodScheduled", {}).get("lastTransitionTime")
        # deletionTimestamp is the end of the grace period, and not the time of the request.
        deadline, grace = metadata.get("deletionTimestamp"), metadata.get("deletionGracePeriodSeconds")
        is_attempt = metadata["labels"].get(labels.STAGE) in POD_STAGES
        return cls(
            name=metadata["name"],
            uid=metadata["uid"],
            attempt_uid=metadata["uid"] if is_attempt else controller_uid(body),
            index=0 if is_attempt else int(annotations.get(labels.POD_INDEX, 0)),
            node=body["spec"].get("nodeName"),
            placed_at=datetime.fromisoformat(placed) if placed else None,
            address=status.get("podIP"),
            running="running" in state,
            ended="terminated" in state or status.get("phase") in ("Succeeded", "Failed"),
            exit=ContainerExit.read(state["terminated"]) if "terminated" in state else None,
            waiting=Notice.read(state.get("waiting")),
            unscheduled=Notice.read(_conditions(body, "False").get("PodScheduled")),
            disruption=Notice.read(by_kubelet or _conditions(body, "True").get("DisruptionTarget")),
            deleted_at=datetime.fromisoformat(deadline) - timedelta(seconds=grace or 0) if deadline else None,
            grace_seconds=grace,
            unannotated_image_id=None if annotations.get(IMAGE_ANNOTATION) == image else image,
            stop_annotation=annotations.get(STOP_ANNOTATION),
            device_claims=tuple(
                claim.get("resourceClaimName") or claim["name"] for claim in status.get("resourceClaimStatuses", ())
            ),
        )

    @property
    def alive(self) -> bool:
        return not self.ended and not self.gone

    @property
    def leaving(self) -> bool:
        return self.gone or self.deleted_at is not None

    @property
    def outcome(self) -> Outcome | None:
        return self.exit.outcome if self.exit else None


def node_terms(volume: Body) -> list[Body]:
    """Returns the node affinity terms of a PersistentVolume, which are empty if every node can mount it."""
    return volume["spec"].get("nodeAffinity", {}).get("required", {}).get("nodeSelectorTerms") or []


@dataclass(frozen=True, slots=True)
class ClaimRecord:
    name: str
    shared: bool
    """Whether several nodes can attach it."""
    volume: str | None
    node_terms: list[Body] | None = None
    """The node affinity of its volume."""
    capacity: int | None = None
    """Its capacity in bytes, once it is bound."""

    @classmethod
    def read(cls, body: Body) -> Self:
        modes = body.get("status", {}).get("accessModes") or body["spec"].get("accessModes", ())
        return cls(
            name=body["metadata"]["name"],
            shared=bool({"ReadWriteMany", "ReadOnlyMany"}.intersection(modes)),
            volume=body["spec"].get("volumeName") or None,
            capacity=int(parse_quantity(body.get("status", {}).get("capacity", {}).get("storage"))) or None,
        )
