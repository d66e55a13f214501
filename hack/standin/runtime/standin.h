/* A stand-in for the CUDA runtime, the driver, cuBLAS and NVML, which is preloaded in place of them.
 *
 * Device memory is host memory, and a kernel launch is counted but does nothing. That is enough for the CUDA build of
 * torch to run all its host code: argument checks, the choice of kernels, the allocator, streams and autograd threads.
 */
#pragma once
#define _GNU_SOURCE
#include <cuda.h>
#include <cuda_runtime_api.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>

/* Defines the library function `name`. The symbol is set through an assembler label, so the definition may leave out
 * the trailing parameters that it does not use without conflicting with the declaration in NVIDIA's header. */
#define API(name, parameters)                   \
  int standin_##name parameters __asm__(#name); \
  int standin_##name parameters

/* The runtime, the driver, cuBLAS and NVML all report success as 0. */
#define SUCCESS 0

#define DOES_NOTHING(name) API(name, (void)) { return SUCCESS; }
#define CREATES_HANDLE(name) API(name, (void **handle)) { *handle = new_handle(); return SUCCESS; }
#define LAUNCHES(name) API(name, (void)) { standin_launches++; return SUCCESS; }
#define WAITS(name) API(name, (void)) { standin_waits++; return SUCCESS; }
/* These answer through their first parameter, or through the one that follows a handle. */
#define ANSWERS(name, value) API(name, (int *answer)) { *answer = value; return SUCCESS; }
#define ANSWERS_FOR_HANDLE(name, value) API(name, (void *handle, int *answer)) { *answer = value; return SUCCESS; }

/* cuda_standin/runtime.py reads these. */
extern atomic_long standin_launches, standin_waits;

extern __thread int standin_current_device;

/* The memory of an H100, and the part of it that is left beside the driver's context. */
#define TOTAL_BYTES ((80L << 30) - (400L << 20))
#define USABLE_BYTES (TOTAL_BYTES - (500L << 20))

/* Streams, events and modules have no state here, so a handle only has to differ from all others. */
void *new_handle(void);
