"""Reads a Node object, or a pool that the chart declares, into the small record that planning uses."""

import hashlib
import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from finetune_api.plan import DeviceRequest
from finetune_operator.placement import amd, nvidia
from finetune_operator.placement.labels import Gpu, LabelReader
from finetune_operator.placement.networks import FastNetwork, read_network
from finetune_operator.placement.quantities import parse_quantity
from finetune_operator.placement.selectors import Requirement, Taint, Term, read_taints, term_for_labels
from finetune_operator.placement.settings import DeclaredPool, ImageKey, PlacementSettings

_ARCHITECTURE = "kubernetes.io/arch"
_OPERATING_SYSTEM = "kubernetes.io/os"
_FIELDS_IN_POOL_ID = ("gpu", "resource", "image", "pins", "unsuitable", "unusable", "declared")
_TIMESTAMP_LABEL = "nvidia.com/gfd.timestamp"
# The CUDA 12 image comes first because it runs on more drivers.
_IMAGES: dict[str, tuple[ImageKey, ...]] = {"cpu": ("cpu",), "nvidia": ("nvidia", "nvidiaCuda13"), "amd": ("amd",)}


@dataclass(frozen=True, slots=True)
class PoolKind:
    """What the nodes of one pool have in common."""

    gpu: Gpu | None
    resource: str | None
    image: ImageKey
    pins: Term
    """The labels that identified the GPU, as node affinity."""
    unsuitable: str | None = None
    """Why none of the chart's trainer images can run on these nodes. A job's own image still might."""
    unusable: str | None = None
    """Why no job can run on these nodes, whatever its image."""
    declared: str | None = None
    """The pool's name, if it comes from the chart."""
    claim: DeviceRequest | None = None
    """How to claim one of the GPUs, if a DRA driver offers them. `resource` is then None."""

    @property
    def pool_id(self) -> str:
        """The pool's ID.

        Running jobs store it in `status.plan.pool`, so the hashed text must stay the same in every release.
        """
        values = ", ".join(f"{name}={getattr(self, name)!r}" for name in _FIELDS_IN_POOL_ID)
        if self.claim:
            values += f", claim={self.claim.selector}"
        digest = hashlib.sha256(f"Kind({values})".encode()).hexdigest()
        name = self.declared or (self.gpu.name if self.gpu else "cpu")
        return f"{name.lower()}-{digest[:6]}"


@dataclass(frozen=True, slots=True)
class Node:
    """The parts of a node that heartbeats leave unchanged. A size is 0 when it is unknown."""

    name: str
    ready: bool
    cordoned: bool
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    cpu: float
    memory: int
    offers: Mapping[PoolKind, int]
    """The GPUs that it has in each pool. Every real node is also in a CPU pool, with none."""
    cpu_architecture: str = "amd64"
    disk: int = 0
    network: FastNetwork | None = None


def is_gpu_resource(resource: str) -> bool:
    return nvidia.is_nvidia_resource(resource) or amd.is_amd_resource(resource)


def read_node(raw: Mapping[str, Any], settings: PlacementSettings) -> Node:
    metadata, spec, status = raw["metadata"], raw.get("spec") or {}, raw.get("status") or {}
    # Interning saves memory, because thousands of nodes repeat the same hundred labels.
    labels = {sys.intern(key): sys.intern(str(value)) for key, value in (metadata.get("labels") or {}).items()}
    # This label changes all the time, and would make every update look like a change to the node.
    labels.pop(_TIMESTAMP_LABEL, None)
    allocatable = status.get("allocatable") or {}
    node_info = status.get("nodeInfo") or {}
    cpu = labels.get(_ARCHITECTURE) or node_info.get("architecture") or "amd64"
    gpus = {name: int(parse_quantity(units)) for name, units in allocatable.items() if is_gpu_resource(name)}
    offers = {_kind(labels, name, units, cpu, settings): units for name, units in gpus.items() if units}
    return Node(
        name=metadata["name"],
        ready=all(c["status"] == "True" for c in status.get("conditions") or () if c["type"] == "Ready"),
        cordoned=bool(spec.get("unschedulable") or metadata.get("deletionTimestamp")),
        labels=labels,
        taints=read_taints(spec.get("taints")),
        cpu=parse_quantity(allocatable.get("cpu")),
        memory=int(parse_quantity(allocatable.get("memory"))),
        offers=offers | {_kind(labels, None, 0, cpu, settings): 0},
        cpu_architecture=cpu,
        disk=int(parse_quantity(allocatable.get("ephemeral-storage"))),
        network=read_network(labels, allocatable, settings.gpus.networks),
    )


def _kind(
    labels: Mapping[str, str], resource: str | None, units: int, cpu: str, settings: PlacementSettings
) -> PoolKind:
    reader = LabelReader(labels)
    gpu = driver = None
    if resource and nvidia.is_nvidia_resource(resource):
        gpu = nvidia.read_nvidia(reader, resource, units, settings.catalogue)
        driver = reader.unpinned_number(*nvidia.DRIVER_LABELS)
    elif resource:
        gpu = amd.read_amd(reader, resource, units, settings.catalogue)
    image, unsuitable = choose_image(gpu, cpu, driver, settings)
    min_driver = settings.image_support[image].min_driver
    if driver is not None and min_driver and not unsuitable:
        # Any driver that the image runs on will do, so that a driver upgrade does not split the pool.
        key = next(key for key in nvidia.DRIVER_LABELS if labels.get(key))
        reader.pins[key] = Requirement(key, "Gt", (str(min_driver - 1),))
    unusable = read_platform(reader)
    if gpu and "-MIG-INVALID" in labels.get(f"{nvidia.WHOLE}.product", ""):
        unusable = "its MIG configuration is invalid"
    return PoolKind(gpu, resource, image, tuple(reader.pins.values()), unsuitable, unusable)


def read_platform(reader: LabelReader) -> str | None:
    """Pins the CPU architecture and the operating system, and returns why no job can run on them, if none can."""
    reader.text(_ARCHITECTURE)
    system = reader.text(_OPERATING_SYSTEM)
    return None if system in (None, "linux") else f"runs {system}"


def choose_image(
    gpu: Gpu | None, cpu: str, driver: int | None, settings: PlacementSettings
) -> tuple[ImageKey, str | None]:
    """Returns the trainer image for a node and None, or the closest image and why it cannot run there.

    An unknown GPU architecture or driver version rules out no image.
    """
    keys = _IMAGES[gpu.vendor if gpu else "cpu"]
    support = settings.image_support
    architecture = gpu.architecture if gpu else None
    built = [key for key in keys if architecture is None or settings.is_built_for(key, architecture, cpu)]
    if not built:
        target = architecture if cpu == "amd64" else f"{architecture} on {cpu}"
        return keys[0], f"no trainer image is built for {target} (chart value gpus.imageSupport)"
    runnable = [key for key in built if cpu in support[key].cpus]
    if not runnable:
        return built[0], f"images.{built[0]} is not built for {cpu} CPUs (chart value gpus.imageSupport)"
    for key in runnable:
        if driver is None or driver >= support[key].min_driver:
            return key, None
    oldest = min(runnable, key=lambda key: support[key].min_driver)
    return oldest, f"driver {driver} is too old: images.{oldest} needs {support[oldest].min_driver} or newer"


def declared_nodes(pool: DeclaredPool, settings: PlacementSettings) -> Iterator[Node]:
    """Yields the nodes that a declared pool would have when it is fully scaled up."""
    model = settings.catalogue.by_name(pool.gpu)
    assert model is not None  # PlacementSettings refuses an unknown GPU.
    gpu = Gpu(model.vendor, model.name, model.architecture, model.memory, model.tflops, link_gbps=model.link_gbps)
    image, unsuitable = choose_image(gpu, pool.labels.get(_ARCHITECTURE, model.cpu), None, settings)
    pins = term_for_labels(pool.labels)
    resource = nvidia.WHOLE if model.vendor == "nvidia" else amd.WHOLE
    offers = {PoolKind(gpu, resource, image, pins, unsuitable, declared=pool.name): pool.gpus_per_node}
    taints = tuple(Taint(taint.key, taint.value, taint.effect) for taint in pool.taints)
    for index in range(pool.max_nodes):
        yield Node(
            name=f"{pool.name}#{index}",
            ready=True,
            cordoned=False,
            labels=pool.labels,
            taints=taints,
            cpu=parse_quantity(pool.cpu),
            memory=int(parse_quantity(pool.memory)),
            offers=offers,
            disk=int(parse_quantity(pool.allocatable.get("ephemeral-storage"))),
            network=read_network(pool.labels, pool.allocatable, settings.gpus.networks),
        )
