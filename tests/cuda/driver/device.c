// The device's settings, which come from the environment, and its counts.
#include "device.h"

#include <cuda.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/mman.h>
#include <unistd.h>

static struct counts own_counts, *shared_counts;

__attribute__((constructor)) static void open_counts(void) {
  const char* path = getenv("NULL_CUDA_COUNTS");
  int file = path ? open(path, O_RDWR) : -1;
  if (file < 0) return;
  shared_counts = mmap(NULL, sizeof own_counts, PROT_READ | PROT_WRITE, MAP_SHARED, file, 0);
  close(file);
}

struct counts* counts(void) { return shared_counts ? shared_counts : &own_counts; }

static long setting(const char* name, long usual) {
  const char* value = getenv(name);
  return value ? atol(value) : usual;
}

int generation(void) { return setting("NULL_CUDA_SM", 90); }

size_t total_memory(void) { return (size_t)setting("NULL_CUDA_MIB", 80 << 10) << 20; }

int shared_memory(void) {
  switch (generation()) {
    case 75: return 64 << 10;
    case 80: return 163 << 10;
    case 90: case 100: return 227 << 10;
    default: return 99 << 10;
  }
}

int device_attribute(int attribute) {
  switch (attribute) {
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR: return generation() / 10;
    case CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR: return generation() % 10;
    case CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT: return PROCESSORS;
    case CU_DEVICE_ATTRIBUTE_WARP_SIZE: return WARP;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_BLOCK: return MOST_THREADS;
    case CU_DEVICE_ATTRIBUTE_MAX_THREADS_PER_MULTIPROCESSOR: return 2 * MOST_THREADS;
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN:
    case CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_MULTIPROCESSOR: return shared_memory();
    default: return 1 << 16;
  }
}

void* new_handle(void) {
  static _Atomic uintptr_t last = 1 << 12;
  return (void*)(last += 16);
}

int launched(void) {
  counts()->launches++;
  return 0;
}
