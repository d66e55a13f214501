"""Identifying AMD GPUs, from the node labeller's labels or a cloud's."""

import re

from finetune_operator.placement.catalogue import Catalogue, GpuModel
from finetune_operator.placement.labels import (
    UNKNOWN,
    Gpu,
    LabelReader,
    read_cloud_count,
    read_cloud_memory,
    read_cloud_model,
)
from finetune_operator.placement.quantities import GIB
from finetune_operator.placement.selectors import Requirement

WHOLE = "amd.com/gpu"

_RESOURCE = re.compile(r"amd\.com/(gpu|[sdtqc]px_nps\d)")
_PREFIXES = ("amd.com/gpu.", "beta.amd.com/gpu.")
_PARTS = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
_DISCOVERY_RULES = {f"feature.node.kubernetes.io/amd-gpu-{name}": name for name in ("mi210", "mi300x")}


def is_amd_resource(resource: str) -> bool:
    return _RESOURCE.fullmatch(resource) is not None


def read_amd(reader: LabelReader, resource: str, units: int, catalogue: Catalogue) -> Gpu:
    device_ids = _values(reader, "device-id")
    sizes = [size * GIB for size in _numbers(reader, "vram")]
    if len(device_ids) > 1:
        return _mixture([catalogue.by_device_id(device_id) for device_id in device_ids], sizes)
    model, name = _read_model(reader, device_ids, catalogue)
    parts = _parts(reader, resource, units, model)
    whole_memory = read_cloud_memory(reader) or (model.memory if model else None)
    if parts == 1:
        memory = max(sizes) if sizes else whole_memory
        return Gpu("amd", name, model.architecture if model else None, memory, model.tflops if model else None)
    # The labeller reads memory once, so its figure may date from before the GPU was partitioned.
    memory = min([*sizes, whole_memory // parts] if whole_memory else sizes, default=None)
    return Gpu("amd", name, model.architecture if model else None, memory, sharing="partition")


def _values(reader: LabelReader, name: str) -> list[str]:
    """`gpu.NAME=VALUE` on a node with one model; `gpu.NAME.VALUE=COUNT` with several, or with an old labeller."""
    if value := reader.text(*(prefix + name for prefix in _PREFIXES)):
        return [value]
    for prefix in _PREFIXES:
        stem = f"{prefix}{name}."
        if keys := sorted(key for key, value in reader.labels.items() if key.startswith(stem) and value):
            reader.pins.update({key: Requirement(key, "Exists") for key in keys})
            return [key.removeprefix(stem) for key in keys]
    return []


def _numbers(reader: LabelReader, name: str) -> list[int]:
    values = (value.removesuffix("G") for value in _values(reader, name))
    return [int(value) for value in values if value.isdecimal() and int(value)]


def _read_model(reader: LabelReader, device_ids: list[str], catalogue: Catalogue) -> tuple[GpuModel | None, str]:
    if device_ids and (model := catalogue.by_device_id(device_ids[0])):
        return model, model.name
    products = _values(reader, "product-name") or [name for key, name in _DISCOVERY_RULES.items() if reader.text(key)]
    if len(products) == 1:
        model = catalogue.by_name(products[0], "amd")
        return model, model.name if model else products[0]
    return read_cloud_model(reader, catalogue, "amd")


def _parts(reader: LabelReader, resource: str, units: int, model: GpuModel | None) -> int:
    """Into how many devices each GPU is cut. The label that says so is off by default, hence the other signs."""
    if resource != WHOLE:
        return _PARTS[resource.removeprefix("amd.com/")[:3]]
    mode = reader.text("amd.com/gpu.compute-memory-partition") or ""
    compute_units = _numbers(reader, "cu-count")
    counts = (reader.unpinned_number(key) for key in reader.labels if key.startswith("beta.amd.com/gpu.device-id."))
    physical = next(counts, None) or read_cloud_count(reader) or units
    return max(
        _PARTS.get(mode[:3], 1),
        round(model.compute_units / min(compute_units)) if model and model.compute_units and compute_units else 1,
        -(-units // physical),
    )


def _mixture(models: list[GpuModel | None], sizes: list[int]) -> Gpu:
    """The device plugin may hand out any of a node's models, so only what they have in common counts."""
    architectures = {model.architecture if model else None for model in models}
    known_sizes = [model.memory for model in models if model]
    return Gpu(
        "amd",
        UNKNOWN,
        architectures.pop() if len(architectures) == 1 else None,
        min(sizes or known_sizes, default=None),
        sharing="one of several models",
    )
