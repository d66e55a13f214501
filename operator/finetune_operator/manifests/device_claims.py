"""The objects through which trainer pods claim devices with DRA: GPUs, network cards and NVLink channels."""

import hashlib
from typing import NamedTuple

from finetune_api.plan import DeviceRequest, Plan
from finetune_operator.inputs.records import Body, JobRecord
from finetune_operator.inputs.settings import Settings
from finetune_operator.manifests.names import base_name, job_labels, owned
from finetune_operator.manifests.network import network_of


class DeviceClaim(NamedTuple):
    name: str
    """The claim's name in the pod."""
    source: Body
    """The ResourceClaimTemplate, or the object for which a driver makes a template of the same name."""


def device_claims(job: JobRecord, plan: Plan, settings: Settings, *, has_compute_domains: bool) -> list[DeviceClaim]:
    requests = {"gpus": plan.pod.gpu_claim} if plan.pod.gpu_claim else {}
    requests |= {f"network-{index}": request for index, request in enumerate(network_of(plan, settings).claims)}
    claims = [DeviceClaim(name, _template(job, name, request)) for name, request in requests.items()]
    # Without NVIDIA's DRA driver, the NVLink channels have to be set up on the host.
    if plan.pod.compute_domain and has_compute_domains:
        claims.append(DeviceClaim("nvlink", _compute_domain(job)))
    return claims


def attach(claims: list[DeviceClaim], pod: Body) -> None:
    if claims:
        pod["resourceClaims"] = [
            {"name": claim.name, "resourceClaimTemplateName": claim.source["metadata"]["name"]} for claim in claims
        ]
        pod["containers"][0]["resources"]["claims"] = [{"name": claim.name} for claim in claims]


def _template(job: JobRecord, name: str, request: DeviceRequest) -> Body:
    exactly: Body = {
        "deviceClassName": request.device_class_name,
        "allocationMode": "ExactCount",
        "count": request.count,
    }
    if request.selector:
        exactly["selectors"] = [{"cel": {"expression": request.selector}}]
    # A template cannot be edited, so it is named by its content, and attempts with the same plan share one.
    digest = hashlib.sha256(request.model_dump_json().encode()).hexdigest()[:8]
    return {
        "apiVersion": "resource.k8s.io/v1",
        "kind": "ResourceClaimTemplate",
        "metadata": owned(job, f"{base_name(job)}-{digest}") | {"labels": job_labels(job)},
        "spec": {"spec": {"devices": {"requests": [{"name": name, "exactly": exactly}]}}},
    }


def _compute_domain(job: JobRecord) -> Body:
    name = f"{base_name(job)}-nvlink"
    return {
        "apiVersion": "resource.nvidia.com/v1beta1",
        "kind": "ComputeDomain",
        "metadata": owned(job, name) | {"labels": job_labels(job)},
        # With numNodes 0, the domain grows with the pods that claim it, so it serves attempts of any size.
        "spec": {"numNodes": 0, "channel": {"resourceClaimTemplate": {"name": name}}},
    }
