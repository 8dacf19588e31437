// A GPU whose kernels do nothing. One library stands in for NVIDIA's driver, CUDA's runtime, cuBLAS
// and cuDNN. Each of their functions that these files lack does nothing, and succeeds.
#pragma once
#include <stddef.h>
#include <stdint.h>

enum { CUDA_RELEASE = 13000, PROCESSORS = 132, MOST_THREADS = 1024, WARP = 32 };

// The layout is also in null_driver.py. Processes that are given the same file share it.
struct counts {
  _Atomic int64_t launches;         // of kernels and of graphs, and calls of cuBLAS and cuDNN
  _Atomic int64_t waits;            // of the host for the device
  _Atomic int64_t pageable_copies;  // to or from host memory that is not pinned
  _Atomic int64_t device_bytes, peak_device_bytes, pinned_bytes;
  _Atomic int64_t peak_of_an_ended_process;  // such as a build
};

struct counts* counts(void);
int generation(void);  // 90 for sm_90
size_t total_memory(void);
int device_attribute(int attribute);  // the driver and the runtime number them alike
int shared_memory(void);              // the most that one block may ask for
void* new_handle(void);
int launched(void);  // counts it, and gives success
