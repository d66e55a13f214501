/* Device memory and pinned memory. Both are anonymous mappings, which take no RAM until they are written. */
#include "standin.h"

#include <limits.h>
#include <pthread.h>
#include <sys/mman.h>

#define MOST_RANGES (1 << 16)

/* Larger copies and fills are skipped. Lowering it lets a large model be held without touching its pages. */
long standin_largest_copy = LONG_MAX;

/* While this is set, the thread's copies to the device and its fills are skipped: see cuda_standin/values.py. */
static __thread int writes_muted;

void standin_mute_writes(int muted) { writes_muted = muted; }

static atomic_long used_bytes;

static int take(long size) {
  if (used_bytes + size > USABLE_BYTES) return cudaErrorMemoryAllocation;
  used_bytes += size;
  return SUCCESS;
}

/* The ranges that CUDA knows, so that it can tell device memory and pinned memory from ordinary memory. */
static struct range {
  char *start;
  size_t size;
  enum cudaMemoryType type;
} ranges[MOST_RANGES];
static int range_count;
static pthread_mutex_t ranges_lock = PTHREAD_MUTEX_INITIALIZER;

static int remember(void *start, size_t size, enum cudaMemoryType type) {
  pthread_mutex_lock(&ranges_lock);
  int has_room = range_count < MOST_RANGES;
  if (has_room) ranges[range_count++] = (struct range){start, size, type};
  pthread_mutex_unlock(&ranges_lock);
  return has_room ? SUCCESS : cudaErrorMemoryAllocation;
}

/* Returns the size of the range, or 0 if none starts there. */
static size_t forget(void *start) {
  size_t size = 0;
  pthread_mutex_lock(&ranges_lock);
  for (int i = 0; i < range_count; i++) {
    if (ranges[i].start == start) {
      size = ranges[i].size;
      ranges[i] = ranges[--range_count];
      break;
    }
  }
  pthread_mutex_unlock(&ranges_lock);
  return size;
}

static enum cudaMemoryType type_of(const char *address) {
  enum cudaMemoryType type = cudaMemoryTypeUnregistered;
  pthread_mutex_lock(&ranges_lock);
  for (int i = 0; i < range_count; i++) {
    if (ranges[i].start <= address && address < ranges[i].start + ranges[i].size) {
      type = ranges[i].type;
      break;
    }
  }
  pthread_mutex_unlock(&ranges_lock);
  return type;
}

static int map(void **start, size_t size, enum cudaMemoryType type) {
  *start = NULL;
  if (size == 0) return SUCCESS;
  *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return *start == MAP_FAILED ? cudaErrorMemoryAllocation : remember(*start, size, type);
}

static size_t unmap(void *start) {
  size_t size = forget(start);
  if (size) munmap(start, size);
  return size;
}

API(cudaMalloc, (void **start, size_t size)) { return take(size) ?: map(start, size, cudaMemoryTypeDevice); }
API(cudaFree, (void *start)) { used_bytes -= unmap(start); return SUCCESS; }

API(cudaMemGetInfo, (size_t *available, size_t *total)) {
  *available = USABLE_BYTES - used_bytes;
  *total = TOTAL_BYTES;
  return SUCCESS;
}

/* Expandable segments reserve addresses first, and then back them with blocks. A block's handle is its size. */
API(cuMemAddressReserve, (void **start, size_t size)) { return map(start, size, cudaMemoryTypeDevice); }
API(cuMemAddressFree, (void *start)) { unmap(start); return SUCCESS; }
API(cuMemGetAllocationGranularity, (size_t *size)) { *size = 2 << 20; return SUCCESS; }
API(cuMemCreate, (size_t *block, size_t size)) { *block = size; return take(size); }
API(cuMemRelease, (size_t block)) { used_bytes -= block; return SUCCESS; }
API(cuMemUnmap, (void *start, size_t size)) { madvise(start, size, MADV_DONTNEED); return SUCCESS; }

API(cudaHostAlloc, (void **start, size_t size)) { return map(start, size, cudaMemoryTypeHost); }
API(cudaFreeHost, (void *start)) { unmap(start); return SUCCESS; }
API(cudaHostUnregister, (void *start)) { return forget(start) ? SUCCESS : cudaErrorHostMemoryNotRegistered; }

API(cudaHostRegister, (void *start, size_t size)) {
  if (type_of(start) != cudaMemoryTypeUnregistered) return cudaErrorHostMemoryAlreadyRegistered;
  return remember(start, size, cudaMemoryTypeHost);
}

API(cudaPointerGetAttributes, (struct cudaPointerAttributes *pointer, void *address)) {
  memset(pointer, 0, sizeof *pointer);
  pointer->type = type_of(address);
  pointer->device = standin_current_device;
  pointer->devicePointer = pointer->hostPointer = address;
  return SUCCESS;
}

/* Triton asks for the device address of each argument, and so refuses a tensor that is on the CPU. */
API(cuPointerGetAttribute, (void **device_address, int which, void *address)) {
  *device_address = address;
  return type_of(address) == cudaMemoryTypeUnregistered ? CUDA_ERROR_INVALID_VALUE : SUCCESS;
}
DOES_NOTHING(cuPointerGetAttributes)

API(cudaMemcpyAsync, (void *to, void *from, size_t size, enum cudaMemcpyKind kind)) {
  int muted = writes_muted && kind != cudaMemcpyDeviceToHost;
  if (!muted && size <= standin_largest_copy) memmove(to, from, size);
  standin_launches++;
  return SUCCESS;
}

API(cudaMemcpy, (void *to, void *from, size_t size, enum cudaMemcpyKind kind)) {
  standin_waits++;
  return standin_cudaMemcpyAsync(to, from, size, kind);
}

API(cudaMemsetAsync, (void *to, int value, size_t size)) {
  if (!writes_muted && size <= standin_largest_copy) memset(to, value, size);
  standin_launches++;
  return SUCCESS;
}

API(cudaMemset, (void *to, int value, size_t size)) { return standin_cudaMemsetAsync(to, value, size); }
