"""Settings for glibc's allocator in ranks that train on the CPU. glibc reads them once, when a process starts."""

MALLOC_ENVIRONMENT = {
    # By default glibc returns each large tensor to the kernel, and faulting its pages in again costs a tenth of a step.
    "MALLOC_MMAP_MAX_": "0",
    "MALLOC_TRIM_THRESHOLD_": str(2**40),
    # glibc's caches of small chunks keep freed blocks from coalescing, which makes the heap a sixth larger.
    "GLIBC_TUNABLES": "glibc.malloc.tcache_count=0:glibc.malloc.mxfast=0",
}
