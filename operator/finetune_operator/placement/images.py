"""Which trainer image suits a node's GPU, driver and CPU."""

from finetune_operator.placement.labels import Gpu
from finetune_operator.placement.settings import ImageKey, Settings

# The CUDA 12 image comes first because it runs on more drivers.
_CHOICES: dict[str, tuple[ImageKey, ...]] = {"cpu": ("cpu",), "nvidia": ("nvidia", "nvidiaCuda13"), "amd": ("amd",)}


def choose_image(gpu: Gpu | None, cpu: str, driver: int | None, settings: Settings) -> tuple[ImageKey, str | None]:
    """The image, or the nearest one and why it does not suit. What the node does not tell rules nothing out."""
    keys = _CHOICES[gpu.vendor if gpu else "cpu"]
    support = settings.image_support
    architecture = gpu.architecture if gpu else None
    built = [key for key in keys if architecture is None or architecture in support[key].architectures]
    if not built:
        return keys[0], f"no trainer image is built for {architecture} (chart value gpus.imageSupport)"
    runnable = [key for key in built if cpu in support[key].cpus]
    if not runnable:
        return built[0], f"images.{built[0]} is not built for {cpu} CPUs (chart value gpus.imageSupport)"
    for key in runnable:
        if driver is None or driver >= support[key].min_driver:
            return key, None
    oldest = min(runnable, key=lambda key: support[key].min_driver)
    return oldest, f"driver {driver} is too old: images.{oldest} needs {support[oldest].min_driver} or newer"
