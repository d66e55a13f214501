"""The pod spec that the prepare pod, the trainer pods and the publish pods share."""

from typing import Any

from finetune_api import labels
from finetune_api.assignment import ASSIGNMENT_VARIABLE, CORES_VARIABLE, DISK_VARIABLE, Assignment
from finetune_api.plan import Plan, PodPlacement
from finetune_api.spec.job import FineTuneJobSpec
from finetune_api.spec.pod import PodResources, PodSpec
from finetune_api.status import Stage
from finetune_operator.inputs.namespace_rules import NamespaceRules
from finetune_operator.inputs.records import IMAGE_ANNOTATION, KUEUE_PREFIX, STOP_ANNOTATION, Body, JobRecord, PodRecord
from finetune_operator.inputs.settings import Settings
from finetune_operator.manifests.admissible import admissible_resources
from finetune_operator.manifests.volumes import DOCKER_CONFIG, claim_folders, config_map_folders, volumes_and_mounts
from finetune_operator.placement.disk import DISK_RESOURCE, SCRATCH
from finetune_operator.placement.quantities import parse_quantity
from finetune_operator.placement.selectors import HOSTNAME_LABEL

PROGRESS_PORT = 9400
CONTAINER_SECURITY_CONTEXT = {
    "allowPrivilegeEscalation": False,
    "readOnlyRootFilesystem": True,
    "capabilities": {"drop": ["ALL"]},
}

_HOST_RESOURCES = ("cpu", "memory", DISK_RESOURCE)
# Karpenter and the Cluster Autoscaler would otherwise move a running pod to empty its node.
_NO_SCALE_DOWN_ANNOTATIONS = {
    "karpenter.sh/do-not-disrupt": "true",
    "cluster-autoscaler.kubernetes.io/safe-to-evict": "false",
}
# Kueue's labels go on the Job only. If children inherited the other labels here, Argo CD or kubectl would take them for
# objects that it manages, and prune them.
_LABELS_NOT_INHERITED = (KUEUE_PREFIX, "app.kubernetes.io/instance", "argocd.argoproj.io/", "applyset.kubernetes.io/")
_JOB_CONTROLLER_LABELS = ("controller-uid", "job-name")
# Any UID must work, with no entry in /etc/passwd and a read-only root.
_ENVIRONMENT = {
    "HOME": SCRATCH,
    "USER": "finetune",
    "XDG_CACHE_HOME": f"{SCRATCH}/cache",
    "HF_HOME": f"{SCRATCH}/cache/huggingface",
    "TRITON_CACHE_DIR": f"{SCRATCH}/cache/triton",
    "TORCHINDUCTOR_CACHE_DIR": f"{SCRATCH}/cache/inductor",
    "MIOPEN_USER_DB_PATH": f"{SCRATCH}/cache/miopen",
    "MIOPEN_CUSTOM_CACHE_DIR": f"{SCRATCH}/cache/miopen",
}


def inherited_labels(job: JobRecord) -> dict[str, str]:
    """Returns the job's own labels that its children get too."""
    prefixes = (*_LABELS_NOT_INHERITED, "batch.kubernetes.io/")
    return {k: v for k, v in job.labels.items() if not k.startswith(prefixes) and k not in _JOB_CONTROLLER_LABELS}


def pod_metadata(job: JobRecord, pod: PodSpec, own_labels: dict[str, str]) -> Body:
    user_labels = {key: value for key, value in pod.labels.items() if not key.startswith(KUEUE_PREFIX)}
    # An injected proxy breaks the ranks' traffic, and keeps a finished pod alive.
    inject = {"sidecar.istio.io/inject": pod.annotations.get("sidecar.istio.io/inject", "false")}
    return {
        "labels": inject | inherited_labels(job) | user_labels | own_labels,
        "annotations": _NO_SCALE_DOWN_ANNOTATIONS | pod.annotations,
    }


def missing_annotations(job: JobRecord, pod: PodRecord) -> dict[str, str]:
    """Returns the annotations that rank 0's pod still lacks: its image's digest, and the request to stop."""
    annotations = {}
    if pod.running and pod.unannotated_image_id:
        annotations[IMAGE_ANNOTATION] = pod.unannotated_image_id
    if isinstance(job.spec, FineTuneJobSpec) and job.spec.stop and pod.stop_annotation == "":
        annotations[STOP_ANNOTATION] = "true"
    return annotations


def pod_security_context(settings: Settings, namespace: str) -> Body:
    restricted = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    return restricted | settings.trainer.pod_security_context | settings.defaults_in(namespace).pod_security_context


def assignment_for(name: str, owner: str, spec: FineTuneJobSpec, **fields: Any) -> Assignment:
    """Returns what a pod is told. It leaves out the pod settings, whose variables may hold secrets."""
    return Assignment(
        name=name,
        spec=spec.model_copy(update={"pod": PodSpec()}),
        owner=owner,
        claims=claim_folders(spec),
        config_maps=config_map_folders(spec),
        **fields,
    )


def prepare_pod_spec(
    spec: FineTuneJobSpec,
    assignment: Assignment,
    placement: PodPlacement,
    settings: Settings,
    namespace: str,
    rules: NamespaceRules,
) -> Body:
    asked = PodResources(limits=spec.pod.resources.limits)  # The job's own requests are those of its trainer pods.
    wanted = _prepare_resources(spec.pod.resources, placement, settings)
    resources = admissible_resources(wanted, asked, rules, spec.pod.priority_class_name)
    return pod_spec(spec, assignment, settings.placement.images.cpu, placement, resources, settings, namespace)


def pod_spec(
    spec: FineTuneJobSpec,
    assignment: Assignment,
    image: str,
    placement: PodPlacement,
    resources: Body,
    settings: Settings,
    namespace: str,
) -> Body:
    pod, plan = spec.pod, assignment.plan
    stage: Stage = "train" if plan else "publish" if assignment.publication else "prepare"
    volumes, mounts = volumes_and_mounts(spec, stage)
    container = {
        "name": labels.CONTAINER,
        "image": pod.image or image,
        "imagePullPolicy": settings.trainer.image_pull_policy,
        "command": ["python", "-m", "finetune_trainer", stage],
        "env": _variables(pod, assignment, placement, resources),
        "envFrom": [source.to_wire() for source in pod.env_from],
        "ports": [{"name": "progress", "containerPort": PROGRESS_PORT}] if plan else [],
        "resources": resources,
        "volumeMounts": mounts,
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "securityContext": CONTAINER_SECURITY_CONTEXT,
    }
    body = {
        "containers": [container],
        "volumes": volumes,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": assignment.grace_seconds,
        "automountServiceAccountToken": False,
        "enableServiceLinks": False,
        "securityContext": pod_security_context(settings, namespace),
        "serviceAccountName": pod.service_account_name,
        "priorityClassName": pod.priority_class_name,
        "imagePullSecrets": [s.to_wire() for s in (*settings.trainer.image_pull_secrets, *pod.image_pull_secrets)],
        "nodeSelector": pod.node_selector,
    }
    body |= _placement(pod, placement)
    return {key: value for key, value in body.items() if value is not None}


def _placement(pod: PodSpec, placement: PodPlacement) -> Body:
    planned = placement.to_wire()
    terms = {"nodeSelectorTerms": [{"matchExpressions": planned["matchExpressions"]}]}
    affinity: Body = {"requiredDuringSchedulingIgnoredDuringExecution": terms} if placement.match_expressions else {}
    if placement.preferred_hostnames:
        on_them = {"key": HOSTNAME_LABEL, "operator": "In", "values": placement.preferred_hostnames}
        preference = {"weight": 100, "preference": {"matchExpressions": [on_them]}}
        affinity["preferredDuringSchedulingIgnoredDuringExecution"] = [preference]
    return {
        "affinity": {"nodeAffinity": affinity} if affinity else {},
        "tolerations": planned["tolerations"] + [toleration.to_wire() for toleration in pod.tolerations],
        "runtimeClassName": placement.runtime_class_name,
    }


def _variables(pod: PodSpec, assignment: Assignment, placement: PodPlacement, resources: Body) -> list[Body]:
    defaults = dict(_ENVIRONMENT)
    # The prepare pod's workers never wait for each other, so they may use the cores that its node has to spare.
    if assignment.plan and (cores := requested_cores(resources)):
        defaults[CORES_VARIABLE] = str(cores)
    if not (assignment.plan and assignment.plan.gpus):
        defaults["NVIDIA_VISIBLE_DEVICES"] = "void"  # A CUDA image that asks for no GPU would otherwise see them all.
    if assignment.plan is None and placement.ephemeral_storage:
        defaults[DISK_VARIABLE] = str(int(parse_quantity(placement.ephemeral_storage)))
    if assignment.plan is None and assignment.spec.registry_secret:
        defaults["DOCKER_CONFIG"] = DOCKER_CONFIG
    variables = {name: {"name": name, "value": value} for name, value in defaults.items()}
    variables |= {variable["name"]: variable for variable in user_variables(pod)}
    variables[ASSIGNMENT_VARIABLE] = {"name": ASSIGNMENT_VARIABLE, "value": assignment.to_variable()}
    return list(variables.values())


def user_variables(pod: PodSpec) -> list[Body]:
    variables = [variable.to_wire() for variable in pod.env]
    for variable in variables:
        if "value" in variable:  # Doubling the dollar signs keeps Kubernetes from expanding $(NAME).
            variable["value"] = variable["value"].replace("$", "$$")
    return variables


def train_resources(asked: PodResources, plan: Plan, placement: PodPlacement) -> Body:
    # Where only a limit is given, Kubernetes makes it the request.
    planned = {"cpu": placement.cpu, "memory": placement.memory, DISK_RESOURCE: placement.ephemeral_storage}
    requests = {name: amount for name, amount in planned.items() if amount and name not in asked.limits}
    gpus = {plan.resource_name: plan.processes_per_node} if plan.resource_name else {}
    devices = placement.network_resources or {}
    return {"requests": requests | asked.requests, "limits": devices | (placement.limits or {}) | asked.limits | gpus}


def requested_cores(resources: Body) -> int | None:
    """Returns a container's CPU request in whole cores, rounded down but at least 1, or None if it requests none."""
    request = parse_quantity(resources["requests"].get("cpu", resources["limits"].get("cpu")))
    return max(1, int(request)) if request else None


def _prepare_resources(asked: PodResources, placement: PodPlacement, settings: Settings) -> Body:
    """Returns the chart's resources for the prepare pod, with each request capped by the job's request and limit."""
    chart = settings.trainer.prepare_resources
    limits = chart.limits | {name: asked.limits[name] for name in _HOST_RESOURCES if name in asked.limits}
    wanted = dict(chart.requests)
    if disk := placement.ephemeral_storage or asked.requests.get(DISK_RESOURCE):
        wanted[DISK_RESOURCE] = max(disk, wanted.get(DISK_RESOURCE, disk), key=parse_quantity)
    requests = {
        name: min(amount, limits.get(name, amount), asked.requests.get(name, amount), key=parse_quantity)
        for name, amount in wanted.items()
    }
    return {"requests": requests, "limits": limits}
