"""The GPUs of this machine, as torch sees them."""

import os
import sys

from finetune_operator.placement import LocalGpu

_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg", "/dev/nvmap")
"""The device files of NVIDIA, AMD, either vendor under WSL, and Jetson."""


def local_gpus() -> tuple[LocalGpu, ...]:
    if sys.platform == "linux" and not any(map(os.path.exists, _DEVICES)):
        return ()  # Without a device file there is no need to import torch, which takes seconds.
    import torch

    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    return tuple(
        LocalGpu(
            vendor="amd" if torch.version.hip else "nvidia",
            name=gpu.name,
            architecture=gpu.gcnArchName.partition(":")[0] if torch.version.hip else f"sm_{gpu.major}{gpu.minor}",
            memory_bytes=gpu.total_memory,
        )
        for gpu in map(torch.cuda.get_device_properties, range(count))
    )
