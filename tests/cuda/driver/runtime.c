// CUDA's runtime, apart from memory: the device, streams, events, graphs and launches.
#define _GNU_SOURCE
#include <cuda_runtime_api.h>
#include <dlfcn.h>
#include <stdio.h>

#include "device.h"

#define GIVES(value, to) { *(to) = (value); return cudaSuccess; }

static cudaStream_t recorded_stream;  // while a graph is being recorded

cudaError_t cudaGetDeviceCount(int* count) GIVES(1, count)
cudaError_t cudaGetDevice(int* device) GIVES(0, device)
cudaError_t cudaDriverGetVersion(int* version) GIVES(CUDA_RELEASE, version)
cudaError_t cudaRuntimeGetVersion(int* version) GIVES(CUDA_RELEASE, version)
cudaError_t cudaDeviceGetAttribute(int* value, enum cudaDeviceAttr name, int device)
    GIVES(device_attribute(name), value)

cudaError_t cudaGetDeviceProperties(struct cudaDeviceProp* found, int device) {
  *found = (struct cudaDeviceProp){
      .major = generation() / 10,
      .minor = generation() % 10,
      .multiProcessorCount = PROCESSORS,
      .totalGlobalMem = total_memory(),
      .warpSize = WARP,
      .regsPerBlock = 1 << 16,
      .regsPerMultiprocessor = 1 << 16,
      .maxThreadsPerBlock = MOST_THREADS,
      .maxThreadsPerMultiProcessor = 2 * MOST_THREADS,
      .maxBlocksPerMultiProcessor = 32,
      .maxThreadsDim = {MOST_THREADS, MOST_THREADS, 64},
      .maxGridSize = {INT32_MAX, UINT16_MAX, UINT16_MAX},
      .l2CacheSize = 50 << 20,
      .memoryBusWidth = 5120,
      .sharedMemPerBlock = 48 << 10,
      .sharedMemPerBlockOptin = shared_memory(),
      .sharedMemPerMultiprocessor = shared_memory() + 1024,
  };
  snprintf(found->name, sizeof found->name, "Null driver sm_%d", generation());
  return cudaSuccess;
}

const char* cudaGetErrorName(cudaError_t error) { return "cudaErrorOfTheNullDriver"; }

const char* cudaGetErrorString(cudaError_t error) {
  if (error == cudaErrorMemoryAllocation) return "out of memory";
  return error == cudaErrorStreamCaptureUnsupported ? "a wait while recording" : "null driver error";
}

cudaError_t cudaGetDriverEntryPointByVersion(const char* name, void** function, unsigned version,
                                             unsigned long long flags,
                                             enum cudaDriverEntryPointQueryResult* status) {
  *function = dlsym(RTLD_DEFAULT, name);
  if (status) *status = *function ? cudaDriverEntryPointSuccess : cudaDriverEntryPointSymbolNotFound;
  return cudaSuccess;
}

// Streams and events. All work is done as soon as it is launched, and takes a millisecond.

cudaError_t cudaDeviceGetStreamPriorityRange(int* least, int* greatest) {
  *least = 0, *greatest = -5;
  return cudaSuccess;
}

cudaError_t cudaStreamCreate(cudaStream_t* stream) GIVES(new_handle(), stream)
cudaError_t cudaStreamCreateWithFlags(cudaStream_t* stream, unsigned flags) GIVES(new_handle(), stream)
cudaError_t cudaStreamCreateWithPriority(cudaStream_t* stream, unsigned flags, int priority)
    GIVES(new_handle(), stream)
cudaError_t cudaEventCreate(cudaEvent_t* event) GIVES(new_handle(), event)
cudaError_t cudaEventCreateWithFlags(cudaEvent_t* event, unsigned flags) GIVES(new_handle(), event)
cudaError_t cudaEventElapsedTime(float* milliseconds, cudaEvent_t start, cudaEvent_t end)
    GIVES(1, milliseconds)

static int is_recorded(cudaStream_t stream) { return stream && stream == recorded_stream; }

cudaError_t cudaStreamSynchronize(cudaStream_t stream) {
  counts()->waits++;
  return is_recorded(stream) ? cudaErrorStreamCaptureUnsupported : cudaSuccess;
}

cudaError_t cudaDeviceSynchronize(void) { return cudaStreamSynchronize(recorded_stream); }
cudaError_t cudaEventSynchronize(cudaEvent_t event) { return cudaStreamSynchronize(NULL); }

// Graphs

cudaError_t cudaStreamBeginCapture(cudaStream_t stream, enum cudaStreamCaptureMode mode)
    GIVES(stream, &recorded_stream)

cudaError_t cudaStreamEndCapture(cudaStream_t stream, cudaGraph_t* graph) {
  recorded_stream = NULL;
  *graph = new_handle();
  return cudaSuccess;
}

cudaError_t cudaStreamIsCapturing(cudaStream_t stream, enum cudaStreamCaptureStatus* status)
    GIVES(is_recorded(stream) ? cudaStreamCaptureStatusActive : cudaStreamCaptureStatusNone, status)

cudaError_t cudaStreamGetCaptureInfo(cudaStream_t stream, enum cudaStreamCaptureStatus* status,
                                     unsigned long long* id, cudaGraph_t* graph,
                                     const cudaGraphNode_t** nodes, const cudaGraphEdgeData** edges,
                                     size_t* count) {
  if (id) *id = (uintptr_t)stream;
  return cudaStreamIsCapturing(stream, status);
}

cudaError_t cudaGraphGetNodes(cudaGraph_t graph, cudaGraphNode_t* nodes, size_t* count) GIVES(1, count)
cudaError_t cudaGraphInstantiateWithFlags(cudaGraphExec_t* ready, cudaGraph_t graph,
                                          unsigned long long flags) GIVES(new_handle(), ready)
cudaError_t cudaGraphLaunch(cudaGraphExec_t graph, cudaStream_t stream) { return launched(); }

// Kernels

void** __cudaRegisterFatBinary(void* code) { return new_handle(); }
cudaError_t __cudaLaunchKernel(void) { return launched(); }

cudaError_t cudaLaunchKernel(const void* kernel, dim3 grid, dim3 block, void** arguments,
                             size_t shared, cudaStream_t stream) { return launched(); }

cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* how, const void* kernel, void** arguments) {
  return launched();
}

cudaError_t cudaFuncGetAttributes(struct cudaFuncAttributes* found, const void* kernel) {
  *found = (struct cudaFuncAttributes){.ptxVersion = generation(), .binaryVersion = generation(),
                                       .maxThreadsPerBlock = MOST_THREADS, .numRegs = 32};
  return cudaSuccess;
}

cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessor(int* blocks, const void* kernel, int threads,
                                                          size_t shared) GIVES(2, blocks)
cudaError_t cudaOccupancyMaxActiveBlocksPerMultiprocessorWithFlags(
    int* blocks, const void* kernel, int threads, size_t shared, unsigned flags) GIVES(2, blocks)
