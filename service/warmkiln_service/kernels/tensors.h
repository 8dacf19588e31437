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
  if (sizeof(Value) == 1) return aoti_torch_dtype_int8();
  return sizeof(Value) == 4 ? aoti_torch_dtype_float32() : aoti_torch_dtype_bfloat16();
}

template <typename Value>
bool holds(AtenTensorHandle tensor) {
  int32_t type = 0;
  return !aoti_torch_get_dtype(tensor, &type) && type == type_of<Value>();
}

// A contiguous tensor. An optional one that was left out has no data.
template <typename Value>
struct DenseOf {
  Value* data = nullptr;
  int64_t* sizes = nullptr;
  int64_t rank = 0, count = 0;

  explicit DenseOf(AtenTensorHandle* optional) {
    if (optional) *this = DenseOf(*optional);
  }
  explicit DenseOf(AtenTensorHandle tensor) {
    bool contiguous = false;
    void* start = nullptr;
    require(!aoti_torch_is_contiguous(tensor, &contiguous) &&
            !aoti_torch_get_data_ptr(tensor, &start) && !aoti_torch_get_sizes(tensor, &sizes) &&
            !aoti_torch_get_dim(tensor, &rank) && !aoti_torch_get_numel(tensor, &count));
    require(contiguous && holds<Value>(tensor) && rank > 0 && count > 0);
    data = static_cast<Value*>(start);
  }

  int64_t last() const { return sizes[rank - 1]; }
  int64_t rows() const { return count / last(); }
  bool absent_or_holds(int64_t expected) const { return !data || count == expected; }
  std::vector<int64_t> sizes_ending_in(int64_t side) const {
    std::vector<int64_t> all(sizes, sizes + rank);
    all.back() = side;
    return all;
  }
};
using Dense = DenseOf<Element>;

// An fp32 row for each image, or for all, or for each token. The operand may have been left out.
struct Broadcast {
  const float* data = nullptr;
  int64_t width = 0, tokens_each = 1;

  Broadcast(AtenTensorHandle* optional, int64_t tokens, int64_t width) : width(width) {
    const DenseOf<float> tensor(optional);
    if (!tensor.data) return;
    require(tensor.last() == width && tokens % tensor.rows() == 0);
    data = tensor.data, tokens_each = tokens / tensor.rows();
  }
  const float* of(int64_t token) const {
    return data ? data + token / tokens_each * width : nullptr;
  }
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
  constexpr bool kUsesTiles = kOnTiles || kInt8OnTiles;
  require(!kUsesTiles || may_use_tiles());
#pragma omp parallel num_threads(threads)
  {
    if (kUsesTiles) claim_tiles();
    work(scratch.data + omp_get_thread_num() * share);
    if (kUsesTiles) release_tiles();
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
