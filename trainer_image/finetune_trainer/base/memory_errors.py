"""Recognising an out-of-memory error (OOM), which each library words in its own way."""

import errno
import re

_GPU_OOM = re.compile(
    r"(CUDA|HIP)( driver)?( error:)? out of memory"  # torch's allocator and the runtime
    r"|(CUBLAS|HIPBLAS|CUDNN|CUSOLVER|CUSPARSE)_STATUS_(INTERNAL_ERROR_DEVICE_)?ALLOC(ATION)?_FAILED"
    r"|(Cuda|CUDA|HIP) failure( \d+)? 'out of memory'|Failed to (CUDA|HIP) (calloc|malloc)"  # NCCL and RCCL
    r"|Triton Error \[(CUDA|HIP)\]:.*out of memory"
    r"|CUDA error \(.*\): out of memory"  # flash-attn 3
    r"|cudaErrorMemoryAllocation|CUDA_ERROR_OUT_OF_MEMORY|hipErrorOutOfMemory"
)
_HOST_OOM = re.compile(r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc")


def is_gpu_oom(error: BaseException) -> bool:
    return bool(_GPU_OOM.search(str(error)))


def is_host_oom(error: BaseException) -> bool:
    refused_by_kernel = isinstance(error, OSError) and error.errno == errno.ENOMEM
    return isinstance(error, MemoryError) or refused_by_kernel or bool(_HOST_OOM.search(str(error)))
