// cuBLAS and cuDNN. Each offers one algorithm for any work, which needs no scratch memory.
#include <cudnn_graph.h>
#include <cudnn_version.h>

#include "device.h"

#define MAKES_A_HANDLE(name) int name(void** handle) { *handle = new_handle(); return 0; }
#define LAUNCHES(name) int name(void) { return launched(); }

MAKES_A_HANDLE(cublasCreate_v2)
MAKES_A_HANDLE(cublasLtCreate)
MAKES_A_HANDLE(cublasLtMatmulDescCreate)
MAKES_A_HANDLE(cublasLtMatmulPreferenceCreate)
MAKES_A_HANDLE(cublasLtMatrixLayoutCreate)
MAKES_A_HANDLE(cudnnCreateTensorDescriptor)
LAUNCHES(cublasSgemm_v2)
LAUNCHES(cublasSgemmStridedBatched)
LAUNCHES(cublasGemmEx)
LAUNCHES(cublasGemmStridedBatchedEx)
LAUNCHES(cublasLtMatmul)

size_t cublasLtGetVersion(void) { return 130100; }

int cublasLtMatmulAlgoGetHeuristic(void* handle, void* work, void* a, void* b, void* c, void* d,
                                   void* preference, int wanted, void* results, int* found) {
  *found = 1;
  return 0;
}

size_t cudnnGetVersion(void) { return CUDNN_VERSION; }
size_t cudnnGetCudartVersion(void) { return CUDA_RELEASE; }
const char* cudnnGetErrorString(cudnnStatus_t status) { return "null driver error"; }
void cudnnGetLastErrorString(char* text, size_t size) { *text = 0; }

cudnnStatus_t cudnnGetProperty(libraryPropertyType type, int* value) {
  *value = type == MAJOR_VERSION ? CUDNN_MAJOR : type == MINOR_VERSION ? CUDNN_MINOR : CUDNN_PATCHLEVEL;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnCreate(cudnnHandle_t* handle) {
  *handle = new_handle();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendCreateDescriptor(cudnnBackendDescriptorType_t type,
                                           cudnnBackendDescriptor_t* descriptor) {
  *descriptor = new_handle();
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendGetAttribute(cudnnBackendDescriptor_t const descriptor,
                                       cudnnBackendAttributeName_t name, cudnnBackendAttributeType_t type,
                                       int64_t room, int64_t* count, void* values) {
  int is_none = type == CUDNN_TYPE_NUMERICAL_NOTE || type == CUDNN_TYPE_BEHAVIOR_NOTE ||
                name == CUDNN_ATTR_ENGINE_KNOB_INFO || name == CUDNN_ATTR_ENGINECFG_KNOB_CHOICES;
  if (count) *count = !is_none;
  if (values && room && type == CUDNN_TYPE_INT64) *(int64_t*)values = 0;
  if (values && room && type == CUDNN_TYPE_INT32) *(int32_t*)values = 0;
  if (values && room && type == CUDNN_TYPE_CHAR) *(char*)values = 0;
  return CUDNN_STATUS_SUCCESS;
}

cudnnStatus_t cudnnBackendExecute(cudnnHandle_t handle, cudnnBackendDescriptor_t plan,
                                  cudnnBackendDescriptor_t tensors) {
  return launched();
}
