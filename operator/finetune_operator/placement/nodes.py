"""From a Node object, or a pool declared in the chart, to the compact record that planning uses."""

import sys
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from finetune_operator.placement import amd, nvidia
from finetune_operator.placement.images import choose_image
from finetune_operator.placement.labels import Gpu, LabelReader
from finetune_operator.placement.quantities import parse_quantity
from finetune_operator.placement.selectors import Requirement, Taint, Term
from finetune_operator.placement.settings import DeclaredPool, ImageKey, Settings

_ARCHITECTURE = "kubernetes.io/arch"
_OPERATING_SYSTEM = "kubernetes.io/os"
_RESTLESS_LABEL = "nvidia.com/gfd.timestamp"


@dataclass(frozen=True, slots=True)
class Kind:
    """What the nodes of one pool have in common."""

    gpu: Gpu | None
    resource: str | None
    image: ImageKey
    pins: Term
    unsuitable: str | None = None
    """Why no trainer image of the chart can run here."""
    unusable: str | None = None
    """Why no image at all can."""
    declared: str | None = None
    """The pool's name, if it comes from the chart."""


@dataclass(frozen=True, slots=True)
class Node:
    """Heartbeats do not change it. `cpu` and `memory` are 0 where the node does not tell."""

    name: str
    ready: bool
    cordoned: bool
    labels: Mapping[str, str]
    taints: tuple[Taint, ...]
    cpu: float
    memory: int
    offers: Mapping[Kind, int]
    """The GPUs that it has in each pool. Every real node is also in a CPU pool, with none."""


def is_gpu_resource(resource: str) -> bool:
    return nvidia.is_nvidia_resource(resource) or amd.is_amd_resource(resource)


def read_node(raw: Mapping[str, Any], settings: Settings) -> Node:
    metadata, spec, status = raw["metadata"], raw.get("spec") or {}, raw.get("status") or {}
    # Thousands of nodes repeat the same hundred labels.
    labels = {sys.intern(key): sys.intern(str(value)) for key, value in (metadata.get("labels") or {}).items()}
    labels.pop(_RESTLESS_LABEL, None)
    allocatable = status.get("allocatable") or {}
    cpu = labels.get(_ARCHITECTURE) or (status.get("nodeInfo") or {}).get("architecture") or "amd64"
    gpus = {name: int(parse_quantity(units)) for name, units in allocatable.items() if is_gpu_resource(name)}
    offers = {_kind(labels, name, units, cpu, settings): units for name, units in gpus.items() if units}
    taints = (Taint(t["key"], str(t.get("value") or ""), t["effect"]) for t in spec.get("taints") or ())
    return Node(
        name=metadata["name"],
        ready=all(c["status"] == "True" for c in status.get("conditions") or () if c["type"] == "Ready"),
        cordoned=bool(spec.get("unschedulable") or metadata.get("deletionTimestamp")),
        labels=labels,
        taints=tuple(taints),
        cpu=parse_quantity(allocatable.get("cpu")),
        memory=int(parse_quantity(allocatable.get("memory"))),
        offers=offers | {_kind(labels, None, 0, cpu, settings): 0},
    )


def _kind(labels: Mapping[str, str], resource: str | None, units: int, cpu: str, settings: Settings) -> Kind:
    reader = LabelReader(labels)
    gpu = driver = None
    if resource and nvidia.is_nvidia_resource(resource):
        gpu = nvidia.read_nvidia(reader, resource, units, settings.catalogue)
        driver = reader.unpinned_number(*nvidia.DRIVER_LABELS)
    elif resource:
        gpu = amd.read_amd(reader, resource, units, settings.catalogue)
    image, unsuitable = choose_image(gpu, cpu, driver, settings)
    if driver is not None and not unsuitable and (oldest := settings.image_support[image].min_driver):
        key = next(key for key in nvidia.DRIVER_LABELS if labels.get(key))
        reader.pins[key] = Requirement(key, "Gt", (str(oldest - 1),))
    reader.text(_ARCHITECTURE)
    unusable = None
    if (system := reader.text(_OPERATING_SYSTEM)) not in (None, "linux"):
        unusable = f"runs {system}"
    elif gpu and "-MIG-INVALID" in labels.get(f"{nvidia.WHOLE}.product", ""):
        unusable = "its MIG configuration is invalid"
    return Kind(gpu, resource, image, tuple(reader.pins.values()), unsuitable, unusable)


def declared_nodes(pool: DeclaredPool, settings: Settings) -> Iterator[Node]:
    """The nodes that the pool would have at its largest."""
    model = settings.catalogue.by_name(pool.gpu)
    assert model is not None  # Settings refuses an unknown GPU.
    gpu = Gpu(model.vendor, model.name, model.architecture, model.memory, model.tflops)
    image, unsuitable = choose_image(gpu, pool.labels.get(_ARCHITECTURE, model.cpu), None, settings)
    pins = tuple(Requirement(key, "In", (value,)) for key, value in sorted(pool.labels.items()))
    resource = nvidia.WHOLE if model.vendor == "nvidia" else amd.WHOLE
    offers = {Kind(gpu, resource, image, pins, unsuitable, declared=pool.name): pool.gpus_per_node}
    taints = tuple(Taint(taint.key, taint.value, taint.effect) for taint in pool.taints)
    cpu, memory = parse_quantity(pool.cpu), int(parse_quantity(pool.memory))
    for index in range(pool.max_nodes):
        yield Node(f"{pool.name}#{index}", True, False, pool.labels, taints, cpu, memory, offers)
