"""Identifies AMD GPUs from the labels of AMD's node labeller or of a cloud."""

import math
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
_PARTITIONS_BY_MODE = {"spx": 1, "dpx": 2, "tpx": 3, "qpx": 4, "cpx": 8}
_FEATURE_LABELS = {f"feature.node.kubernetes.io/amd-gpu-{name}": name for name in ("mi210", "mi300x")}


def is_amd_resource(resource: str) -> bool:
    return _RESOURCE.fullmatch(resource) is not None


def read_amd(reader: LabelReader, resource: str, units: int, catalogue: Catalogue) -> Gpu:
    device_ids = _values(reader, "device-id")
    labelled_memory = [size * GIB for size in _numbers(reader, "vram")]
    if len(device_ids) > 1:
        return _common_gpu([catalogue.by_device_id(device_id) for device_id in device_ids], labelled_memory)
    model, name = _read_model(reader, device_ids, catalogue)
    architecture = model.architecture if model else None
    partitions = _partitions(reader, resource, units, model)
    whole_memory = read_cloud_memory(reader) or (model.memory if model else None)
    if partitions == 1:
        memory = max(labelled_memory, default=whole_memory)
        tflops, link_gbps = (model.tflops, model.link_gbps) if model else (None, None)
        return Gpu("amd", name, architecture, memory, tflops, link_gbps=link_gbps)
    # The labeller reads memory once, so its figure may date from before the GPU was partitioned.
    upper_bounds = list(labelled_memory)
    if whole_memory:
        upper_bounds.append(whole_memory // partitions)
    return Gpu("amd", name, architecture, min(upper_bounds, default=None), sharing="partition")


def _values(reader: LabelReader, name: str) -> list[str]:
    """Returns the values of one property, which the labeller writes in two forms.

    A node with one GPU model has `gpu.NAME=VALUE`. With several models, or an old labeller, it has
    `gpu.NAME.VALUE=COUNT`.
    """
    if value := reader.text(*(prefix + name for prefix in _PREFIXES)):
        return [value]
    for prefix in _PREFIXES:
        stem = f"{prefix}{name}."
        keys = sorted(key for key, value in reader.labels.items() if key.startswith(stem) and value)
        if keys:
            reader.pins.update({key: Requirement(key, "Exists") for key in keys})
            return [key.removeprefix(stem) for key in keys]
    return []


def _numbers(reader: LabelReader, name: str) -> list[int]:
    values = (value.removesuffix("G") for value in _values(reader, name))
    return [int(value) for value in values if value.isdecimal() and int(value)]


def _read_model(reader: LabelReader, device_ids: list[str], catalogue: Catalogue) -> tuple[GpuModel | None, str]:
    if device_ids and (model := catalogue.by_device_id(device_ids[0])):
        return model, model.name
    products = _values(reader, "product-name")
    if not products:
        products = [name for key, name in _FEATURE_LABELS.items() if reader.text(key)]
    if len(products) == 1:
        model = catalogue.by_name(products[0], "amd")
        return model, model.name if model else products[0]
    return read_cloud_model(reader, catalogue, "amd")


def _partitions(reader: LabelReader, resource: str, units: int, model: GpuModel | None) -> int:
    """Returns the number of devices into which each GPU is partitioned.

    The label that gives the partition mode is off by default, so the compute units and the device count are read too.
    """
    if resource != WHOLE:
        return _PARTITIONS_BY_MODE[resource.removeprefix("amd.com/")[:3]]
    mode = reader.text("amd.com/gpu.compute-memory-partition") or ""
    by_mode = _PARTITIONS_BY_MODE.get(mode[:3], 1)

    by_compute_units = 1
    compute_units = _numbers(reader, "cu-count")
    if model and model.compute_units and compute_units:
        by_compute_units = round(model.compute_units / min(compute_units))

    counts = (reader.unpinned_number(key) for key in reader.labels if key.startswith("beta.amd.com/gpu.device-id."))
    physical_gpus = next(counts, None) or read_cloud_count(reader) or units
    return max(by_mode, by_compute_units, math.ceil(units / physical_gpus))


def _common_gpu(models: list[GpuModel | None], labelled_memory: list[int]) -> Gpu:
    """Returns a GPU with only what a node's models have in common, since the device plugin may assign any of them."""
    architectures = {model.architecture if model else None for model in models}
    architecture = architectures.pop() if len(architectures) == 1 else None
    sizes = labelled_memory or [model.memory for model in models if model]
    return Gpu("amd", UNKNOWN, architecture, min(sizes, default=None), sharing="one of several models")
