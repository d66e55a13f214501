"""Environment variables for a process that trains. They must be set before torch and transformers are imported."""

import os

OFFLINE = {"HF_HUB_OFFLINE": "1", "USE_HUB_KERNELS": "NO"}
"""Variables that prevent Hub access.

All files are fetched before training, but some models would ask the Hub for kernels on import.
"""

WITHOUT_TF32 = {"TRITON_F32_DEFAULT": "ieee", "NVIDIA_TF32_OVERRIDE": "0"}
"""Variables that turn TF32 off.

By default Triton's matmuls and cuDNN's convolutions round fp32 to TF32, which has the precision of fp16.
"""

RANK_DEFAULTS_VARIABLE = "FINETUNE_RANK_DEFAULTS"
"""Lists the variables that the launcher has added for its ranks, so that a grader's process can do without them."""

_ALLOCATOR_VARIABLES = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")
"""The current name, and two older ones that torch still reads."""


def allocator_environment(vendor: str) -> dict[str, str]:
    """Returns variables for torch's GPU memory allocator, or none if the user has already configured it.

    Packs differ in length, which fragments fixed-size segments, so we ask for expandable segments. ROCm is left alone:
    torch 2.11 ignores the setting there, and later builds hang or crash with it on some drivers.
    """
    if vendor != "nvidia" or any(name in os.environ for name in _ALLOCATOR_VARIABLES):
        return {}
    return {"PYTORCH_ALLOC_CONF": "expandable_segments:True"}
