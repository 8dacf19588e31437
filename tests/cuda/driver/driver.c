// The driver's own interface, through which Triton's kernels are loaded and launched.
#include <cuda.h>

#include "device.h"

#define GIVES(value, to) { *(to) = (value); return CUDA_SUCCESS; }

CUresult cuDriverGetVersion(int* version) GIVES(CUDA_RELEASE, version)
CUresult cuDeviceGet(CUdevice* device, int index) GIVES(0, device)
CUresult cuDeviceGetAttribute(int* value, CUdevice_attribute name, CUdevice device)
    GIVES(device_attribute(name), value)
CUresult cuGetErrorString(CUresult error, const char** text) GIVES("null driver error", text)
CUresult cuCtxGetCurrent(CUcontext* context) GIVES((CUcontext)16, context)
CUresult cuDevicePrimaryCtxRetain(CUcontext* context, CUdevice device) GIVES((CUcontext)16, context)

CUresult cuDevicePrimaryCtxGetState(CUdevice device, unsigned* flags, int* is_active) {
  *flags = 0, *is_active = 1;
  return CUDA_SUCCESS;
}

CUresult cuPointerGetAttribute(void* value, CUpointer_attribute name, CUdeviceptr address)
    GIVES(address, (CUdeviceptr*)value)

CUresult cuModuleLoad(CUmodule* module, const char* path) GIVES(new_handle(), module)
CUresult cuModuleLoadData(CUmodule* module, const void* code) GIVES(new_handle(), module)
CUresult cuModuleLoadDataEx(CUmodule* module, const void* code, unsigned count, CUjit_option* options,
                            void** values) GIVES(new_handle(), module)
CUresult cuModuleGetFunction(CUfunction* kernel, CUmodule module, const char* name)
    GIVES(new_handle(), kernel)

CUresult cuFuncGetAttribute(int* value, CUfunction_attribute name, CUfunction kernel) {
  switch (name) {
    case CU_FUNC_ATTRIBUTE_MAX_THREADS_PER_BLOCK: GIVES(MOST_THREADS, value)
    case CU_FUNC_ATTRIBUTE_NUM_REGS: GIVES(32, value)
    default: GIVES(0, value)
  }
}

// A plan works out its grids from the sizes of a call, so this is worth checking.
CUresult cuLaunchKernel(CUfunction kernel, unsigned x, unsigned y, unsigned z, unsigned threads_x,
                        unsigned threads_y, unsigned threads_z, unsigned shared, CUstream stream,
                        void** arguments, void** extra) {
  int fits = x && y && z && x <= INT32_MAX && y <= UINT16_MAX && z <= UINT16_MAX;
  return fits && shared <= shared_memory() ? launched() : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig* how, CUfunction kernel, void** arguments, void** extra) {
  return cuLaunchKernel(kernel, how->gridDimX, how->gridDimY, how->gridDimZ, how->blockDimX,
                        how->blockDimY, how->blockDimZ, how->sharedMemBytes, NULL, NULL, NULL);
}
