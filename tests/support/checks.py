"""Short ways to call the start-up checks, and kernels to try them on."""

import os
from functools import partial
from types import SimpleNamespace

import torch.distributed as dist

from finetune_trainer.base.comparison import first_failure
from finetune_trainer.base.mesh import Axis
from finetune_trainer.checks.kernel import KernelCheck, plain_attention
from finetune_trainer.checks.kernel_choice import choose_kernel


def kernel_fault(kernel, variant, device, dtype, **settings):
    """Why the kernel fails its check, or None."""
    return first_failure(partial(KernelCheck([variant], device, dtype, **settings).run, kernel), Axis())


def choose(planned, check, explicit=False):
    """Call on a rank."""
    plan = SimpleNamespace(attention=planned)
    return choose_kernel(plan, check, Axis(dist.group.WORLD), explicit=explicit)


def plain_attention_in_fp32(q, k, v, segments, options):
    return plain_attention(q.float(), k.float(), v.float(), segments, options)


def exiting_kernel(*_):
    os._exit(1)
