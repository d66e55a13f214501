/* What the cards say about themselves. STANDIN_GPUS is their number, and STANDIN_SM their compute capability. */
#include "standin.h"

#include <stdio.h>

#define CUDA_13_0 13000

__thread int standin_current_device;

static int setting(const char *name, int otherwise) {
  const char *value = getenv(name);
  return value ? atoi(value) : otherwise;
}

static int card_count(void) { return setting("STANDIN_GPUS", 1); }

static int capability(void) { return setting("STANDIN_SM", 90); }

/* Compilers choose tile sizes by this, so it follows the architecture. */
static int shared_memory_per_block(void) {
  switch (capability()) {
    case 75: return 64 << 10;
    case 80: return 163 << 10;
    case 90: case 100: case 103: return 227 << 10;
    default: return 99 << 10;
  }
}

/* The driver numbers its attributes as the runtime does. Sizes and clocks are an H100's. */
static int attribute(enum cudaDeviceAttr which) {
  switch (which) {
    case cudaDevAttrComputeCapabilityMajor: return capability() / 10;
    case cudaDevAttrComputeCapabilityMinor: return capability() % 10;
    case cudaDevAttrMultiProcessorCount: return 132;
    case cudaDevAttrWarpSize: return 32;
    case cudaDevAttrMaxThreadsPerBlock: case cudaDevAttrMaxBlockDimX: case cudaDevAttrMaxBlockDimY: return 1024;
    case cudaDevAttrMaxBlockDimZ: return 64;
    case cudaDevAttrMaxGridDimX: return 2147483647;
    case cudaDevAttrMaxGridDimY: case cudaDevAttrMaxGridDimZ: return 65535;
    case cudaDevAttrMaxThreadsPerMultiProcessor: return capability() == 75 ? 1024 : 2048;
    case cudaDevAttrMaxBlocksPerMultiprocessor: return 32;
    case cudaDevAttrMaxRegistersPerBlock: case cudaDevAttrMaxRegistersPerMultiprocessor: return 65536;
    case cudaDevAttrMaxSharedMemoryPerBlock: return 48 << 10;
    case cudaDevAttrMaxSharedMemoryPerBlockOptin: return shared_memory_per_block();
    case cudaDevAttrMaxSharedMemoryPerMultiprocessor: return shared_memory_per_block() + 1024;
    case cudaDevAttrL2CacheSize: return 50 << 20;
    case cudaDevAttrClockRate: return 1980000;
    case cudaDevAttrMemoryClockRate: return 2619000;
    case cudaDevAttrGlobalMemoryBusWidth: return 5120;
    default: return 0;
  }
}

API(cudaDeviceGetAttribute, (int *value, int which)) { *value = attribute(which); return SUCCESS; }
API(cuDeviceGetAttribute, (int *value, int which)) { *value = attribute(which); return SUCCESS; }

API(cudaGetDeviceProperties, (struct cudaDeviceProp *card)) {
  memset(card, 0, sizeof *card);
  /* The name reaches logs and reports, where it must not pass for a real card. */
  snprintf(card->name, sizeof card->name, "Stand-in sm_%d", capability());
  card->totalGlobalMem = TOTAL_BYTES;
  card->unifiedAddressing = 1;
  card->major = attribute(cudaDevAttrComputeCapabilityMajor);
  card->minor = attribute(cudaDevAttrComputeCapabilityMinor);
  card->multiProcessorCount = attribute(cudaDevAttrMultiProcessorCount);
  card->warpSize = attribute(cudaDevAttrWarpSize);
  card->maxThreadsPerBlock = attribute(cudaDevAttrMaxThreadsPerBlock);
  card->maxThreadsPerMultiProcessor = attribute(cudaDevAttrMaxThreadsPerMultiProcessor);
  card->maxBlocksPerMultiProcessor = attribute(cudaDevAttrMaxBlocksPerMultiprocessor);
  card->regsPerBlock = attribute(cudaDevAttrMaxRegistersPerBlock);
  card->regsPerMultiprocessor = attribute(cudaDevAttrMaxRegistersPerMultiprocessor);
  card->sharedMemPerBlock = attribute(cudaDevAttrMaxSharedMemoryPerBlock);
  card->sharedMemPerBlockOptin = attribute(cudaDevAttrMaxSharedMemoryPerBlockOptin);
  card->sharedMemPerMultiprocessor = attribute(cudaDevAttrMaxSharedMemoryPerMultiprocessor);
  card->l2CacheSize = attribute(cudaDevAttrL2CacheSize);
  card->memoryBusWidth = attribute(cudaDevAttrGlobalMemoryBusWidth);
  for (int axis = 0; axis < 3; axis++) {
    card->maxThreadsDim[axis] = attribute(cudaDevAttrMaxBlockDimX + axis);
    card->maxGridSize[axis] = attribute(cudaDevAttrMaxGridDimX + axis);
  }
  return SUCCESS;
}

/* Every kernel claims to be small enough for any block size. */
API(cudaFuncGetAttributes, (struct cudaFuncAttributes *kernel)) {
  memset(kernel, 0, sizeof *kernel);
  kernel->maxThreadsPerBlock = 1024;
  kernel->numRegs = 32;
  kernel->ptxVersion = kernel->binaryVersion = capability();
  return SUCCESS;
}

API(cuFuncGetAttribute, (int *value, CUfunction_attribute which)) {
  *value = which == CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK ? 1024 : which == CU_FUNC_ATTRIBUTE_NUM_REGS ? 32 : 0;
  return SUCCESS;
}

ANSWERS(cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags, 2)
ANSWERS(cuOccupancyMaxActiveBlocksPerMultiprocessor, 2)
ANSWERS(cuOccupancyMaxActiveClusters, 66)

API(cudaSetDevice, (int device)) { standin_current_device = device; return SUCCESS; }
API(cuDeviceGet, (int *device, int index)) { *device = index; return SUCCESS; }
ANSWERS(cudaGetDevice, standin_current_device)
ANSWERS(cuCtxGetDevice, standin_current_device)
ANSWERS(cudaGetDeviceCount, card_count())
ANSWERS(cudaDeviceCanAccessPeer, 0)
ANSWERS(cudaDriverGetVersion, CUDA_13_0)
ANSWERS(cudaRuntimeGetVersion, CUDA_13_0)
ANSWERS(cuDriverGetVersion, CUDA_13_0)

/* torch asks NVML for the number of cards, and its allocator asks whether they are on an NVLink fabric. */
ANSWERS(nvmlDeviceGetCount_v2, card_count())
ANSWERS(nvmlSystemGetCudaDriverVersion_v2, CUDA_13_0)
ANSWERS_FOR_HANDLE(nvmlDeviceGetComputeRunningProcesses, 0)
DOES_NOTHING(nvmlInit)
DOES_NOTHING(nvmlInit_v2)
DOES_NOTHING(nvmlDeviceGetHandleByPciBusId_v2)
DOES_NOTHING(nvmlDeviceGetNvLinkRemoteDeviceType)
DOES_NOTHING(nvmlDeviceGetNvLinkRemotePciInfo_v2)

/* The struct begins with the caller's version. Zeros in the rest mean that there is no fabric. */
API(nvmlDeviceGetGpuFabricInfoV, (void *device, char *fabric)) {
  memset(fabric + sizeof(unsigned), 0, 32);
  return SUCCESS;
}
