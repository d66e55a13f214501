"""SDPA's flash back end has returned garbage on ROCm with several GPUs, so it is switched off there.

See https://github.com/huggingface/transformers/pull/30850. transformers has dropped its workaround. This one stays,
because it costs speed only where SDPA is the last resort. It does not affect torch's varlen kernel, which every rank
compares with plain attention on its own GPU before it is used.
"""

import torch

NAME = "rocm-sdpa-no-flash"


def applies(ranks: int) -> bool:
    return torch.version.hip is not None and ranks > 1


def apply() -> None:
    torch.backends.cuda.enable_flash_sdp(False)
