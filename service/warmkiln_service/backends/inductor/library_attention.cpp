// Lets a plan call the operator in rewrites/gpu/flash_libraries.py, which is written in Python.
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <cstring>

// The dispatcher takes over the handles that it is given.
static StableIValue another_handle(AtenTensorHandle tensor) {
  AtenTensorHandle own = nullptr;
  aoti_torch_new_tensor_handle(tensor, &own);
  return reinterpret_cast<StableIValue>(own);
}

extern "C" AOTITorchError aoti_torch_cuda_library_attention(AtenTensorHandle query, AtenTensorHandle key,
                                                            AtenTensorHandle values, int64_t release,
                                                            double scale, AtenTensorHandle* result) {
  StableIValue stack[] = {another_handle(query), another_handle(key), another_handle(values),
                          static_cast<StableIValue>(release), 0};
  std::memcpy(&stack[4], &scale, sizeof scale);
  AOTITorchError status = aoti_torch_call_dispatcher("warmkiln::library_attention", "", stack);
  if (status == AOTI_TORCH_SUCCESS) *result = reinterpret_cast<AtenTensorHandle>(stack[0]);
  return status;
}
