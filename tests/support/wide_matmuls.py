"""bf16 matmuls that are computed in fp32 and rounded once, as a GPU's tensor cores compute them.

On a processor without AVX-512, torch's own bf16 matmul is a scalar loop that takes most of a sweep's time.
"""

import warnings
from functools import cache, partial

import torch


@cache  # This also keeps the library alive, without which its kernels would go.
def widen_bf16_matmuls():
    library = torch.library.Library("aten", "IMPL")
    if not torch.cpu.get_capabilities().get("avx512_f"):
        with warnings.catch_warnings(action="ignore"):  # That kernels are being replaced.
            for name in ("mm", "bmm", "addmm", "addmm_", "mm.out"):
                default = torch.library.get_kernel(f"aten::{name}", "CPU").call_boxed
                library.impl(name, partial(_widened, name, default), "CPU", with_keyset=True)
    return library


def _widened(name, default, keys, *tensors, **options):
    if any(tensor.dtype != torch.bfloat16 for tensor in tensors):
        return default(keys, *tensors, **options)
    wide = [tensor.float() for tensor in tensors]
    if name == "mm.out":
        return options["out"].resize_(len(wide[0]), wide[1].size(1)).copy_(torch.mm(*wide))
    result = default(keys, *wide, **options)
    return tensors[0].copy_(result) if name == "addmm_" else result.bfloat16()
