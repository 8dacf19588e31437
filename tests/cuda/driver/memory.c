// Device memory is addresses with nothing behind them, so host code that reads one crashes.
#include <cuda_runtime_api.h>
#include <pthread.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "device.h"

enum { MOST_REGIONS = 1 << 16, EVERY_NUMBER = 64 };

static struct region {
  char* start;
  size_t size;
  enum cudaMemoryType type;
  pid_t owner;
} regions[MOST_REGIONS];
static int region_count;
static int64_t own_bytes, own_peak;  // of this process, on the device
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static void count(struct region region, int sign) {
  struct counts* all = counts();
  int64_t change = sign * (int64_t)region.size;
  if (region.type == cudaMemoryTypeHost) all->pinned_bytes += change;
  else all->device_bytes += change, own_bytes += change;
  if (own_bytes > own_peak) own_peak = own_bytes;
  if (all->device_bytes > all->peak_device_bytes) all->peak_device_bytes = all->device_bytes;
}

// A server and its builds share the device, and the memory of one that ends is free again.
__attribute__((destructor)) static void free_all(void) {
  for (struct region* each = regions; each < regions + region_count; each++)
    if (each->owner == getpid()) count(*each, -1);
  region_count = 0;
  if (own_peak > counts()->peak_of_an_ended_process) counts()->peak_of_an_ended_process = own_peak;
}

static struct region* region_of(const char* address) {
  for (struct region* each = regions; each < regions + region_count; each++)
    if (each->start <= address && address < each->start + each->size) return each;
  return NULL;
}

static enum cudaMemoryType type_of(const void* address) {
  pthread_mutex_lock(&lock);
  struct region* found = region_of(address);
  enum cudaMemoryType type = found ? found->type : cudaMemoryTypeUnregistered;
  pthread_mutex_unlock(&lock);
  return type;
}

static cudaError_t allocate(void** address, size_t size, enum cudaMemoryType type) {
  int access = type == cudaMemoryTypeHost ? PROT_READ | PROT_WRITE : PROT_NONE;
  *address = size ? mmap(NULL, size, access, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0) : NULL;
  if (*address == MAP_FAILED || region_count == MOST_REGIONS) return cudaErrorMemoryAllocation;
  pthread_mutex_lock(&lock);
  count(regions[region_count++] = (struct region){*address, size, type, getpid()}, 1);
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}

cudaError_t cudaMalloc(void** address, size_t size) {
  if (counts()->device_bytes + size > total_memory()) return cudaErrorMemoryAllocation;
  return allocate(address, size, cudaMemoryTypeDevice);
}

cudaError_t cudaHostAlloc(void** address, size_t size, unsigned flags) {
  return allocate(address, size, cudaMemoryTypeHost);
}

cudaError_t cudaFree(void* address) {
  counts()->waits++;
  pthread_mutex_lock(&lock);
  struct region* found = region_of(address);
  if (found) {
    count(*found, -1);
    munmap(found->start, found->size);
    *found = regions[--region_count];
  }
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}

cudaError_t cudaFreeHost(void* address) { return cudaFree(address); }

cudaError_t cudaHostRegister(void* address, size_t size, unsigned flags) {
  pthread_mutex_lock(&lock);
  count(regions[region_count++] = (struct region){address, size, cudaMemoryTypeHost, getpid()}, 1);
  pthread_mutex_unlock(&lock);
  return cudaSuccess;
}

cudaError_t cudaHostUnregister(void* address) {
  pthread_mutex_lock(&lock);
  struct region* found = region_of(address);
  if (found) {
    count(*found, -1);
    *found = regions[--region_count];
  }
  pthread_mutex_unlock(&lock);
  return found ? cudaSuccess : cudaErrorHostMemoryNotRegistered;
}

cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  *total = total_memory();
  *free = *total - counts()->device_bytes;
  return cudaSuccess;
}

cudaError_t cudaPointerGetAttributes(struct cudaPointerAttributes* found, const void* address) {
  void* own = (void*)address;
  *found = (struct cudaPointerAttributes){.type = type_of(own), .devicePointer = own, .hostPointer = own};
  return cudaSuccess;
}

// No kernel writes a result, so what the host reads is made up. A lone flag is true, so a result is
// "finite". A lone number is 64 as an integer, so a mask has that many tokens, and nearly zero as a
// float, so an engine has no error. All else is zeros.
static void read_back(unsigned char* target, size_t size) {
  memset(target, 0, size);
  if (size == 1) *target = 1;
  if (size == 4 || size == 8) *target = EVERY_NUMBER;
}

cudaError_t cudaMemcpyAsync(void* target, const void* source, size_t size, enum cudaMemcpyKind kind,
                            cudaStream_t stream) {
  enum cudaMemoryType to = type_of(target), from = type_of(source);
  if (size && (to == cudaMemoryTypeUnregistered || from == cudaMemoryTypeUnregistered))
    counts()->pageable_copies++;
  if (to != cudaMemoryTypeDevice) read_back(target, size);
  return cudaSuccess;
}

cudaError_t cudaMemcpy(void* target, const void* source, size_t size, enum cudaMemcpyKind kind) {
  counts()->waits++;
  return cudaMemcpyAsync(target, source, size, kind, NULL);
}
