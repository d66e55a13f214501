"""Compile the GPU's fused layers for this machine's device, time that, and compare each with the plain layer.

Without a GPU, the compiler writes C++ for the same functions, which shows that they compile and what they compute.
"""

import os
import time

os.environ.update(USE_HUB_KERNELS="0", TORCHINDUCTOR_FORCE_DISABLE_CACHES="1")

import torch

from finetune_trainer.doctor.device_checks import check_fusion
from finetune_trainer.model.transforms.fusing import GPU_FUSIONS


def main():
    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    for fusion in (own for first in GPU_FUSIONS for own in (first, *first.rivals) if own.runs_on(device)):
        started = time.perf_counter()
        detail = check_fusion(fusion, device, torch.bfloat16)
        seconds = time.perf_counter() - started
        print(f"{fusion.name} on {device}: compiled in {seconds:.0f} s; {detail}")


if __name__ == "__main__":
    main()
