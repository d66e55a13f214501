/* Contexts, streams, events and kernels. Launches and waits are counted, and all work is done at once. */
#include "standin.h"

#include <dlfcn.h>

atomic_long standin_launches, standin_waits;

void *new_handle(void) {
  static atomic_long last = 1 << 20;
  return (void *)(last += 64);
}

static int succeed(void) { return SUCCESS; }

/* torch looks up the driver's functions by name. Those that are not defined here have no results that it reads. */
API(cudaGetDriverEntryPointByVersion, (const char *name, void **function, int version, long flags, int *status)) {
  *function = dlsym(RTLD_DEFAULT, name) ?: (void *)succeed;
  if (status) *status = cudaDriverEntryPointSuccess;
  return SUCCESS;
}

API(cuGetErrorString, (int error, const char **text)) {
  *text = error == CUDA_ERROR_OUT_OF_MEMORY ? "out of memory" : "an error of the stand-in CUDA runtime";
  return SUCCESS;
}
DOES_NOTHING(cudaGetLastError)
DOES_NOTHING(cudaPeekAtLastError)

/* Every thread has the same context, and it is always active. */
API(cuCtxGetCurrent, (void **context)) { *context = (void *)64; return SUCCESS; }

API(cuDevicePrimaryCtxGetState, (int device, unsigned *flags, int *active)) {
  *flags = 0;
  *active = 1;
  return SUCCESS;
}
CREATES_HANDLE(cuDevicePrimaryCtxRetain)
DOES_NOTHING(cuInit)
DOES_NOTHING(cuCtxSetCurrent)
DOES_NOTHING(cuCtxGetLimit)
DOES_NOTHING(cuCtxSetLimit)
WAITS(cudaDeviceSynchronize)

/* Streams, none of which is ever captured into a graph. */
API(cudaDeviceGetStreamPriorityRange, (int *least, int *greatest)) {
  *least = 0;
  *greatest = -5;
  return SUCCESS;
}
ANSWERS_FOR_HANDLE(cudaStreamIsCapturing, cudaStreamCaptureStatusNone)
ANSWERS_FOR_HANDLE(cudaStreamGetCaptureInfo, cudaStreamCaptureStatusNone)
ANSWERS_FOR_HANDLE(cudaStreamGetPriority, 0)
CREATES_HANDLE(cudaStreamCreate)
CREATES_HANDLE(cudaStreamCreateWithFlags)
CREATES_HANDLE(cudaStreamCreateWithPriority)
DOES_NOTHING(cudaStreamQuery)
DOES_NOTHING(cudaStreamWaitEvent)
DOES_NOTHING(cudaStreamDestroy)
DOES_NOTHING(cudaThreadExchangeStreamCaptureMode)
WAITS(cudaStreamSynchronize)

/* Events. Autotuners repeat a kernel until a time is filled, so a long duration keeps them short. */
API(cudaEventElapsedTime, (float *milliseconds)) { *milliseconds = 5; return SUCCESS; }
CREATES_HANDLE(cudaEventCreate)
CREATES_HANDLE(cudaEventCreateWithFlags)
DOES_NOTHING(cudaEventRecord)
DOES_NOTHING(cudaEventRecordWithFlags)
DOES_NOTHING(cudaEventQuery)
DOES_NOTHING(cudaEventDestroy)
WAITS(cudaEventSynchronize)

/* torch's own kernels, which go through the runtime. */
CREATES_HANDLE(__cudaGetKernel)
DOES_NOTHING(cudaFuncSetAttribute)
DOES_NOTHING(__cudaPushCallConfiguration)
DOES_NOTHING(__cudaPopCallConfiguration)
LAUNCHES(cudaLaunchKernel)
LAUNCHES(__cudaLaunchKernel)
LAUNCHES(cudaLaunchKernelExC)

/* Kernels that are compiled at run time, such as Triton's, which go through the driver. */
CREATES_HANDLE(cuModuleLoad)
CREATES_HANDLE(cuModuleLoadData)
CREATES_HANDLE(cuModuleLoadDataEx)
CREATES_HANDLE(cuModuleGetFunction)
DOES_NOTHING(cuModuleUnload)
DOES_NOTHING(cuFuncSetAttribute)
DOES_NOTHING(cuFuncSetCacheConfig)
DOES_NOTHING(cuTensorMapEncodeTiled)
DOES_NOTHING(cuTensorMapEncodeIm2col)
LAUNCHES(cuLaunchKernel)
LAUNCHES(cuLaunchKernelEx)
