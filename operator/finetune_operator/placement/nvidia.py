"""Identifies NVIDIA GPUs from the labels of GPU Feature Discovery or of a cloud."""

import math
import re
from dataclasses import replace

from finetune_operator.placement.catalogue import Catalogue, words
from finetune_operator.placement.labels import (
    INSTANCE_TYPE,
    Gpu,
    LabelReader,
    read_cloud_count,
    read_cloud_memory,
    read_cloud_model,
)
from finetune_operator.placement.quantities import MIB

WHOLE = "nvidia.com/gpu"
DRIVER_LABELS = ("nvidia.com/cuda.driver-version.major", "nvidia.com/cuda.driver.major")

_RESOURCE = re.compile(r"nvidia\.com/(gpu|mig-[\w.+-]+?)(\.shared)?")
_PROFILE_GIGABYTES = re.compile(r"\.(\d+)gb")
_MIG_ONLY_LABELS = (f"{WHOLE}.slices.gi", f"{WHOLE}.multiprocessors", f"{WHOLE}.engines.decoder")
_STRATEGY_LABELS = (f"{WHOLE}.sharing-strategy", "cloud.google.com/gke-gpu-sharing-strategy")
# The family "blackwell" is left out, because it stands for both sm_100 and sm_120.
_FAMILIES = {"volta": "sm_70", "turing": "sm_75", "ampere": "sm_80", "ada-lovelace": "sm_89", "hopper": "sm_90"}
_MIG = "MIG slice"
_AZURE_A10_PART = re.compile(r"Standard_NV(6|12|18)ads_A10_v5")
"""The Azure VM sizes that get a fraction of an A10, in proportion to their cores."""
_AZURE_CORES_PER_A10 = 36


def is_nvidia_resource(resource: str) -> bool:
    return _RESOURCE.fullmatch(resource) is not None


def read_nvidia(reader: LabelReader, resource: str, units: int, catalogue: Catalogue) -> Gpu:
    gpu = _read_model(reader, catalogue)
    if resource.startswith("nvidia.com/mig-"):
        labelled = reader.number(f"{resource.removesuffix('.shared')}.memory")
        return _slice(gpu, labelled * MIB if labelled else _profile_memory(resource))
    if profile := reader.text("cloud.google.com/gke-gpu-partition-size"):
        return _slice(gpu, _profile_memory(profile))
    product = reader.labels.get(f"{WHOLE}.product", "")
    if "MIG" in words(product) or any(key in reader.labels for key in _MIG_ONLY_LABELS):
        labelled = reader.number(f"{WHOLE}.memory")
        return _slice(gpu, labelled * MIB if labelled else _profile_memory(product))
    fractional_vm = _AZURE_A10_PART.fullmatch(reader.labels.get(INSTANCE_TYPE, ""))
    if fractional_vm and gpu.memory and not product:
        reader.text(INSTANCE_TYPE)
        return replace(
            gpu, memory=gpu.memory * int(fractional_vm[1]) // _AZURE_CORES_PER_A10, tflops=None, sharing="vGPU"
        )
    named_shared = resource != WHOLE or "SHARED" in words(product)
    return _with_sharing(gpu, reader, units, named_shared=named_shared)


def _read_model(reader: LabelReader, catalogue: Catalogue) -> Gpu:
    if product := reader.text(f"{WHOLE}.product"):
        model = catalogue.by_name(product, "nvidia")
        name = model.name if model else product
    else:
        model, name = read_cloud_model(reader, catalogue, "nvidia")
    major, minor = reader.number(f"{WHOLE}.compute.major"), reader.number(f"{WHOLE}.compute.minor")
    architecture = f"sm_{major}{minor or 0}" if major else None
    if model and architecture and model.architecture != architecture:
        # The compute capability is more reliable than a name, so the catalogue's entry must be for another product.
        model, name = None, product or architecture
    if model:
        architecture = model.architecture
    elif architecture is None:
        architecture = _FAMILIES.get(reader.text(f"{WHOLE}.family") or "")
    mebibytes = reader.number(f"{WHOLE}.memory")
    memory = mebibytes * MIB if mebibytes else read_cloud_memory(reader)
    if memory is None and model:
        memory = model.memory
    if model is None:
        return Gpu("nvidia", name, architecture, memory)
    return Gpu("nvidia", name, architecture, memory, model.tflops, link_gbps=model.link_gbps)


def _slice(gpu: Gpu, memory: int | None) -> Gpu:
    return replace(gpu, memory=memory, tflops=None, sharing=_MIG)


def _profile_memory(profile: str) -> int | None:
    """Estimates the bytes of a MIG profile. Its name rounds the memory up: 1g.5gb has 4,864 MiB."""
    match = _PROFILE_GIGABYTES.search(profile)
    return int(match[1]) * 950 * MIB if match else None


def _with_sharing(gpu: Gpu, reader: LabelReader, units: int, *, named_shared: bool) -> Gpu:
    strategy = reader.text(*(key for key in _STRATEGY_LABELS if reader.labels.get(key) != "none"))
    labelled_replicas = reader.unpinned_number(f"{WHOLE}.replicas", "cloud.google.com/gke-max-shared-clients-per-gpu")
    # GPU Feature Discovery reports one replica when it does not share the device plugin's configuration, so the
    # allocatable units are compared with the physical GPUs too.
    physical_gpus = reader.unpinned_number(f"{WHOLE}.count") or read_cloud_count(reader) or units
    replicas = max(labelled_replicas or 1, math.ceil(units / physical_gpus))
    if strategy == "mps":
        memory = gpu.memory // replicas if gpu.memory else None
        return replace(gpu, memory=memory, tflops=None, sharing="MPS share")
    if named_shared or strategy or replicas > 1:
        return replace(gpu, tflops=None, sharing="time-sliced")
    return gpu
