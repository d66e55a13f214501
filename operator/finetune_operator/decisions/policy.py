"""Refuses a spec that the chart's security settings forbid, or whose output would be lost with its pod."""

from pathlib import PurePosixPath
from posixpath import normpath

from finetune_api.errors import JobError
from finetune_api.reasons import Reason
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.pod import PodSpec
from finetune_api.uris import parse_uri
from finetune_operator.inputs.settings import SecuritySettings
from finetune_operator.manifests.network import VOLUME_PREFIX

_CONFINEMENT_ANNOTATIONS = (
    "container.apparmor.security.beta.kubernetes.io/",
    "container.seccomp.security.alpha.kubernetes.io/",
    "seccomp.security.alpha.kubernetes.io/",
)
_GPU_RESOURCES = ("nvidia.com/gpu", "nvidia.com/mig-", "amd.com/")
_DEVICE_VARIABLES = ("NVIDIA_VISIBLE_DEVICES", "AMD_VISIBLE_DEVICES")


def check_policy(spec: FineTuneJobSpec, security: SecuritySettings) -> None:
    if spec.model.trust_remote_code and not security.allow_remote_code:
        raise _not_allowed("a model's own code", "allowRemoteCode", "spec.model.trustRemoteCode")
    _check_grader_code(spec, security)
    _check_allowances(spec.pod, security)
    _check_privileges(spec.pod)
    _check_output_persists(spec)


def _not_allowed(what: str, value: str, field: str) -> JobError:
    message = f"This cluster does not allow {what}. Remove it, or ask for the chart value security.{value}."
    return JobError(Reason.FORBIDDEN, message, field)


def _check_grader_code(spec: FineTuneJobSpec, security: SecuritySettings) -> None:
    if security.allow_remote_code if security.allow_grader_code is None else security.allow_grader_code:
        return
    if spec.code:
        raise _not_allowed("a job's own code", "allowGraderCode", "spec.code")
    # A function needs no spec.code: it may name any installed module, or one on a volume through PYTHONPATH.
    for index, grader in enumerate(spec.graders or ()):
        if grader.function:
            raise _not_allowed("a grader function", "allowGraderCode", f"spec.graders[{index}].function")


def _is_within(path: str, folder: str) -> bool:
    return PurePosixPath(normpath(path)).is_relative_to(normpath(folder))


def _check_allowances(pod: PodSpec, security: SecuritySettings) -> None:
    if pod.image and not security.allow_custom_images:
        raise _not_allowed("a custom image", "allowCustomImages", "spec.pod.image")
    account = pod.service_account_name
    if account not in (None, "default", *security.allowed_service_accounts):
        raise _not_allowed(f"the service account {account}", "allowedServiceAccounts", "spec.pod.serviceAccountName")
    for path in (volume.host_path.path for volume in pod.volumes if volume.host_path):
        if not any(_is_within(path, folder) for folder in security.allowed_host_paths):
            raise _not_allowed(f"the host path {path}", "allowedHostPaths", "spec.pod.volumes")


def _check_privileges(pod: PodSpec) -> None:
    for key in pod.annotations:
        if key.startswith(_CONFINEMENT_ANNOTATIONS):
            raise JobError(Reason.FORBIDDEN, f"{key} changes the pod's confinement. Remove it.", "spec.pod.annotations")
    if (pod.priority_class_name or "").startswith("system-"):
        message = f"{pod.priority_class_name} is for the cluster's own pods. Name another class."
        raise JobError(Reason.FORBIDDEN, message, "spec.pod.priorityClassName")
    for field, keys in (("annotations", pod.annotations), ("labels", pod.labels)):
        if reserved := next((key for key in keys if key.startswith("batch.kubernetes.io/")), None):
            raise JobError(Reason.INVALID_SPEC, f"The Job controller sets {reserved}. Remove it.", f"spec.pod.{field}")
    for mount in pod.volume_mounts:
        if mount.name.startswith(VOLUME_PREFIX):
            message = f"Volumes named {VOLUME_PREFIX}* belong to the chart's gpus.networks. Choose another name."
            raise JobError(Reason.FORBIDDEN, message, "spec.pod.volumeMounts")
    for variable in pod.env:
        if variable.name in _DEVICE_VARIABLES:
            message = f"{variable.name} exposes GPUs that the pod was not given. Set spec.resources.gpus instead."
            raise JobError(Reason.FORBIDDEN, message, "spec.pod.env")
    for name in pod.resources.requests | pod.resources.limits:
        if name.startswith(_GPU_RESOURCES):
            message = f"The plan sets {name}. Ask for GPUs with spec.resources.gpus."
            raise JobError(Reason.INVALID_SPEC, message, "spec.pod.resources")


def _check_output_persists(spec: FineTuneJobSpec) -> None:
    output = parse_uri(spec.output.uri)
    if output.scheme != "path":
        return
    persistent = {v.name for v in spec.pod.volumes if v.persistent_volume_claim or v.csi or v.host_path}
    enclosing = [mount for mount in spec.pod.volume_mounts if _is_within(output.path, mount.mount_path)]
    innermost = max(enclosing, key=lambda mount: len(normpath(mount.mount_path)), default=None)
    if innermost is None or innermost.name not in persistent or innermost.read_only:
        message = (
            f"{output.path} would be lost with the pod. Use pvc:// or s3://, "
            "or mount a persistent, writable volume there with spec.pod.volumes and volumeMounts."
        )
        raise JobError(Reason.INVALID_SPEC, message, "spec.output.uri")
