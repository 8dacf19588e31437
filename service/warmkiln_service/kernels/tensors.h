// Tensors, through AOTInductor's C interface. It checks no shapes or strides, so the kernels do.
#pragma once

#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <initializer_list>
#include <utility>
#include <vector>

#include "products.h"

namespace {

struct Refusal {};

inline void require(bool condition) {
  if (!condition) throw Refusal{};
}

template <typename Value>
int32_t type_of() {
  return sizeof(Value) == 4 ? aoti_torch_dtype_float32() : aoti_torch_dtype_bfloat16();
}

// A contiguous tensor of elements. An optional one that was left out has no data.
struct Dense {
  Element* data = nullptr;
  int64_t* sizes = nullptr;
  int64_t rank = 0, count = 0;

  explicit Dense(AtenTensorHandle* optional) {
    if (optional) *this = Dense(*optional);
  }
  explicit Dense(AtenTensorHandle tensor) {
    bool contiguous = false;
    int32_t type = 0;
    void* start = nullptr;
    require(!aoti_torch_is_contiguous(tensor, &contiguous) &&
            !aoti_torch_get_dtype(tensor, &type) && !aoti_torch_get_data_ptr(tensor, &start) &&
            !aoti_torch_get_sizes(tensor, &sizes) && !aoti_torch_get_dim(tensor, &rank) &&
            !aoti_torch_get_numel(tensor, &count));
    require(contiguous && type == type_of<Element>() && rank > 0 && count > 0);
    data = static_cast<Element*>(start);
  }

  int64_t last() const { return sizes[rank - 1]; }
  bool absent_or_holds(int64_t expected) const { return !data || count == expected; }
};

// A new tensor from torch's allocator, freed unless it is handed over.
template <typename Value = Element>
class Fresh {
 public:
  explicit Fresh(const std::vector<int64_t>& sizes) {
    std::vector<int64_t> strides(sizes.size(), 1);
    for (size_t i = sizes.size() - 1; i > 0; --i) strides[i - 1] = strides[i] * sizes[i];
    void* start = nullptr;
    require(!aoti_torch_empty_strided(sizes.size(), sizes.data(), strides.data(), type_of<Value>(),
                                      aoti_torch_device_type_cpu(), 0, &handle_) &&
            !aoti_torch_get_data_ptr(handle_, &start));
    data = static_cast<Value*>(start);
  }
  Fresh(const Fresh&) = delete;
  ~Fresh() {
    if (handle_) aoti_torch_delete_tensor_object(handle_);
  }
  AtenTensorHandle hand_over() { return std::exchange(handle_, nullptr); }

  Value* data;

 private:
  AtenTensorHandle handle_ = nullptr;
};

// Runs work(scratch) on every thread, each with `floats` of its own.
template <typename Work>
void on_all_threads(int64_t floats, Work work) {
  const int64_t threads = omp_get_max_threads(), share = round_up(floats, kLine);
  const Fresh<float> scratch({threads, share});
  require(!kOnTiles || may_use_tiles());
#pragma omp parallel num_threads(threads)
  {
    if (kOnTiles) claim_tiles();
    work(scratch.data + omp_get_thread_num() * share);
    if (kOnTiles) release_tiles();
  }
}

template <typename Kernel>
AOTITorchError answer(AtenTensorHandle* result, Kernel kernel) {
  try {
    *result = kernel();
    return AOTI_TORCH_SUCCESS;
  } catch (...) {  // the plan raises an error that names the kernel
    return AOTI_TORCH_FAILURE;
  }
}

}  // namespace
