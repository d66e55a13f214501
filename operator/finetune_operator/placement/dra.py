"""Reads the GPUs that NVIDIA's and AMD's DRA drivers publish in ResourceSlices, and those that claims hold."""

import json
from collections import Counter, defaultdict
from collections.abc import Container, Iterator, Mapping
from typing import Any, NamedTuple

from finetune_api.plan import DeviceRequest
from finetune_operator.placement.catalogue import Catalogue, GpuVendor
from finetune_operator.placement.counters import Amounts, count_that_fit, read_amounts
from finetune_operator.placement.labels import UNKNOWN, Gpu, LabelReader
from finetune_operator.placement.nodes import Node, PoolKind, choose_image, read_platform
from finetune_operator.placement.quantities import parse_quantity
from finetune_operator.placement.settings import PlacementSettings

_VENDORS: dict[str, GpuVendor] = {"gpu.nvidia.com": "nvidia", "gpu.amd.com": "amd"}
# For each driver and type of device, its DeviceClass and how it shares a GPU. Other types are for virtual machines.
_TYPES = {
    ("gpu.nvidia.com", "gpu"): ("gpu.nvidia.com", None),
    ("gpu.nvidia.com", "mig"): ("mig.nvidia.com", "MIG slice"),
    ("gpu.amd.com", "amdgpu"): ("gpu.amd.com", None),
    ("gpu.amd.com", "amdgpu-partition"): ("gpu.amd.com", "partition"),
}


class DeviceId(NamedTuple):
    driver: str
    pool: str
    name: str


class _Model(NamedTuple):
    """What the devices of one of our pools have in common."""

    driver: str
    type: str
    product: str | None
    memory: int
    architecture: str | None
    pci_id: str | None
    driver_major: int | None


class _Slice(NamedTuple):
    pool: tuple[str, str]
    generation: int
    devices: dict[DeviceId, _Model]
    counters: Amounts
    """The counters that this slice offers to the devices of its pool, which may be listed in other slices."""
    consumption: dict[DeviceId, Amounts]
    """The counters that each device consumes. Even a device that no job could use consumes them when it is claimed."""


class DeviceInventory:
    """The DRA devices and their claims. Each method that changes it returns the names of the affected nodes."""

    def __init__(self) -> None:
        self._slices: defaultdict[str, dict[str, _Slice]] = defaultdict(dict)
        self._node_of_slice: dict[str, str] = {}
        self._node_of_pool: dict[tuple[str, str], str] = {}
        self._claims: dict[str, list[DeviceId]] = {}
        self._held: Counter[DeviceId] = Counter()

    def put_slice(self, raw: Mapping[str, Any]) -> set[str]:
        name, spec = raw["metadata"]["name"], raw["spec"]
        node = spec.get("nodeName")
        if spec["driver"] not in _VENDORS or not node:
            return set()
        pool = spec["driver"], spec["pool"]["name"]
        generation, counters = int(spec["pool"].get("generation", 0)), read_amounts(spec.get("sharedCounters"), "name")
        self._slices[node][name] = _Slice(pool, generation, dict(_devices(spec)), counters, dict(_consumption(spec)))
        self._node_of_slice[name] = self._node_of_pool[pool] = node
        return {node}

    def drop_slice(self, name: str) -> set[str]:
        node = self._node_of_slice.pop(name, None)
        if node is None:
            return set()
        pool = self._slices[node].pop(name).pool
        if not any(other.pool == pool for other in self._slices[node].values()):
            self._node_of_pool.pop(pool, None)
        if not self._slices[node]:
            del self._slices[node]
        return {node}

    def put_claim(self, uid: str, raw: Mapping[str, Any]) -> set[str]:
        allocation = (raw.get("status") or {}).get("allocation") or {}
        results = (allocation.get("devices") or {}).get("results") or ()
        # A claim with admin access, such as a monitor's, leaves the device free for others.
        held = [result for result in results if result["driver"] in _VENDORS and not result.get("adminAccess")]
        return self._hold(uid, [DeviceId(result["driver"], result["pool"], result["device"]) for result in held])

    def drop_claim(self, uid: str) -> set[str]:
        return self._hold(uid, [])

    def _hold(self, uid: str, devices: list[DeviceId]) -> set[str]:
        before = self._claims.pop(uid, [])
        if devices:
            self._claims[uid] = devices
        self._held.update(devices)
        for device in before:
            self._held[device] -= 1
            if not self._held[device]:
                del self._held[device]
        pools = {(device.driver, device.pool) for device in set(before) ^ set(devices)}
        return {self._node_of_pool[pool] for pool in pools if pool in self._node_of_pool}

    def max_allocatable(self, node: str, devices: list[DeviceId]) -> int:
        """Returns how many of the node's devices could be allocated together if no claim held any."""
        return self._allocatable(node, devices, ())

    def free(self, node: str, devices: list[DeviceId]) -> int:
        """Returns how many of the node's devices could be allocated together now."""
        return self._allocatable(node, devices, self._held)

    def _allocatable(self, node: str, devices: list[DeviceId], held: Container[DeviceId]) -> int:
        slices, total = self._current_slices(node), 0
        for pool in {one.pool for one in slices}:
            of_pool = [one for one in slices if one.pool == pool]
            capacity = {counter: amount for one in of_pool for counter, amount in one.counters.items()}
            consumption = {device: amounts for one in of_pool for device, amounts in one.consumption.items()}
            wanted = (consumption[device] for device in devices if device in consumption and device not in held)
            consumed = (amounts for device, amounts in consumption.items() if device in held)
            total += count_that_fit(wanted, capacity, consumed)
        return total

    def _current_slices(self, node: str) -> list[_Slice]:
        """Returns the node's slices that belong to the newest generation of their pool."""
        slices = self._slices.get(node, {}).values()
        return [one for one in slices if one.generation == max(o.generation for o in slices if o.pool == one.pool)]

    def offers(self, node: Node, settings: PlacementSettings) -> dict[PoolKind, list[DeviceId]]:
        """Returns the node's DRA devices by pool.

        If a device plugin also offers a vendor's GPUs, the plugin is used.
        """
        plugin_vendors = {kind.gpu.vendor for kind in node.offers if kind.gpu and kind.resource}
        by_model = defaultdict(list)
        for one in self._current_slices(node.name):
            for device, model in one.devices.items():
                if _VENDORS[model.driver] not in plugin_vendors:
                    by_model[model].append(device)
        offers: dict[PoolKind, list[DeviceId]] = defaultdict(list)
        for model, devices in by_model.items():
            offers[_kind(model, node, settings)] += devices
        # A device cannot be allocated before the slice with its counters has been published.
        return {kind: devices for kind, devices in offers.items() if self.max_allocatable(node.name, devices)}


def _devices(spec: Mapping[str, Any]) -> Iterator[tuple[DeviceId, _Model]]:
    driver = spec["driver"]
    for entry in spec.get("devices") or ():
        device = entry.get("basic") or entry  # A list saved from the API's v1beta1 has this extra level.
        attributes = _values(device.get("attributes"), driver)
        tainted = any(taint["effect"] != "None" for taint in device.get("taints") or ())
        if tainted or (driver, attributes.get("type")) not in _TYPES:
            continue
        capability = attributes.get("cudaComputeCapability")
        version = attributes.get("driverVersion") if _VENDORS[driver] == "nvidia" else None
        model = _Model(
            driver=driver,
            type=attributes["type"],
            product=attributes.get("productName"),
            memory=int(parse_quantity(_values(device.get("capacity"), driver).get("memory"))),
            architecture="sm_" + "".join(capability.split(".")[:2]) if capability else None,
            pci_id=attributes.get("deviceID"),
            driver_major=int(version.partition(".")[0]) if version else None,
        )
        yield DeviceId(driver, spec["pool"]["name"], entry["name"]), model


def _consumption(spec: Mapping[str, Any]) -> Iterator[tuple[DeviceId, Amounts]]:
    for entry in spec.get("devices") or ():
        amounts = read_amounts((entry.get("basic") or entry).get("consumesCounters"), "counterSet")
        yield DeviceId(spec["driver"], spec["pool"]["name"], entry["name"]), amounts


def _values(entries: Mapping[str, Mapping[str, Any]] | None, driver: str) -> dict[str, str]:
    """Returns a device's attributes or capacities as text, without the optional driver prefix in their names."""
    values = {}
    for name, entry in (entries or {}).items():
        value = entry.get("string") or entry.get("version") or entry.get("value")
        if value:
            values[name.removeprefix(f"{driver}/")] = str(value)
    return values


def _kind(model: _Model, node: Node, settings: PlacementSettings) -> PoolKind:
    device_class, sharing = _TYPES[model.driver, model.type]
    gpu = _gpu(model, sharing, settings.catalogue)
    image, unsuitable = choose_image(gpu, node.cpu_architecture, model.driver_major, settings)
    min_driver = settings.image_support[image].min_driver if model.driver_major and not unsuitable else 0
    claim = DeviceRequest(device_class_name=device_class, selector=_selector(model, min_driver))
    reader = LabelReader(node.labels)
    unusable = read_platform(reader)
    return PoolKind(gpu, None, image, tuple(reader.pins.values()), unsuitable, unusable, claim=claim)


def _gpu(model: _Model, sharing: str | None, catalogue: Catalogue) -> Gpu:
    vendor = _VENDORS[model.driver]
    known = catalogue.by_device_id(model.pci_id.removeprefix("0x")) if model.pci_id else None
    known = known or catalogue.by_name(model.product or "", vendor)
    # The compute capability is more reliable than the product name.
    if known is None or model.architecture not in (None, known.architecture):
        return Gpu(vendor, model.product or UNKNOWN, model.architecture, model.memory or None, sharing=sharing)
    if sharing:
        return Gpu(vendor, known.name, known.architecture, model.memory or None, sharing=sharing)
    memory = model.memory or known.memory
    return Gpu(vendor, known.name, known.architecture, memory, known.tflops, link_gbps=known.link_gbps)


def _selector(model: _Model, min_driver: int) -> str:
    """Returns a CEL selector for devices of this model.

    Each attribute is guarded with has(), because a missing one is an error that stops all scheduling of the pod.
    """
    attributes, capacity = f'device.attributes["{model.driver}"]', f'device.capacity["{model.driver}"]'
    # A JSON string is also a CEL string.
    conditions = [(f"{attributes}.type", f" == {json.dumps(model.type)}")]
    if model.product:
        conditions.append((f"{attributes}.productName", f" == {json.dumps(model.product, ensure_ascii=False)}"))
    if model.memory:
        conditions.append((f"{capacity}.memory", f'.compareTo(quantity("{model.memory}")) == 0'))
    if min_driver:
        conditions.append((f"{attributes}.driverVersion", f'.compareTo(semver("{min_driver}.0.0")) >= 0'))
    return " && ".join(f"has({value}) && {value}{test}" for value, test in conditions)
