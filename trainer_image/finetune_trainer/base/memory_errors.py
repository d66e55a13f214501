"""Recognising an out-of-memory error (OOM), which each library words in its own way."""

import errno
import re

_GPU_OOM = re.compile(
    # torch's allocator, and its checks of runtime and driver calls. flash-attn 2 reports through the same checks.
    r"(CUDA|HIP)( driver)?( error:)? out of memory"
    r"|would exceed allowed memory\. \(out of memory\)"
    r"|(CUBLAS|HIPBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_(INTERNAL_ERROR_DEVICE_)?ALLOC(ATION)?_FAILED"
    # NCCL and RCCL, whose last warning torch quotes.
    r"|(Cuda|HIP) failure:?( \d+)? 'out of memory'|Failed to CUDA (calloc|malloc)"
    r"|Triton Error \[(CUDA|HIP)\]:.*out of memory"
    # The error codes by name, as CUDA's Python bindings give them to flash-attn 4.
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory"
    # flash-attn 3 is absent: it allocates through torch, and on any other CUDA error it exits without raising.
)
_HOST_OOM = re.compile(
    r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|Failed to CUDA host alloc"
)


def is_gpu_oom(error: BaseException) -> bool:
    return bool(_GPU_OOM.search(str(error)))


def is_host_oom(error: BaseException) -> bool:
    refused_by_kernel = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or refused_by_kernel or bool(_HOST_OOM.search(str(error)))
