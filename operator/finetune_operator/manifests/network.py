"""What the trainer pods of a plan on several nodes get for their network. The prepare pod gets none of it."""

from finetune_api.plan import Plan
from finetune_api.spec.pod import PodSpec, Variable
from finetune_operator.inputs.defaults import merged_pod
from finetune_operator.inputs.settings import Settings
from finetune_operator.placement.networks import EFA
from finetune_operator.placement.settings import NetworkSettings

VOLUME_PREFIX = "finetune-network-"
INTERFACE_ANNOTATIONS = (
    "k8s.v1.cni.cncf.io/networks",
    "networking.gke.io/interfaces",
    "networking.gke.io/default-interface",
)
"""The annotations that attach network cards, which may exist only on the trainers' nodes."""

_EFA_DEVICE_CLASS = "efa.networking.k8s.aws"


def network_of(plan: Plan, settings: Settings) -> NetworkSettings:
    return settings.placement.gpus.networks[plan.pod.network_name] if plan.pod.network_name else NetworkSettings()


def with_network(pod: PodSpec, plan: Plan, settings: Settings) -> PodSpec:
    """Adds the fast network's annotations, variables and volumes to the pod. The job's own settings win."""
    if plan.network is None:
        return pod
    network = network_of(plan, settings)
    variables = []
    claims_efa = any(claim.device_class_name == _EFA_DEVICE_CLASS for claim in network.claims)
    if claims_efa or EFA in (plan.pod.network_resources or ()):
        # The image keeps AWS's plugin under this name alone, so that NCCL does not load it on other networks.
        variables.append(Variable(name="NCCL_NET_PLUGIN", value="ofi"))
    network_pod = PodSpec(
        annotations=network.annotations,
        env=[*variables, *network.env],
        volumes=[volume.model_copy(update={"name": VOLUME_PREFIX + volume.name}) for volume in network.volumes],
        volume_mounts=[
            mount.model_copy(update={"name": VOLUME_PREFIX + mount.name}) for mount in network.volume_mounts
        ],
    )
    return merged_pod(pod, network_pod)
