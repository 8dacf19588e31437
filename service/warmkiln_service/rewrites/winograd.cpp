// Winograd convolution on NHWC fp32 tensors. winograd.py holds the maths and the PyTorch twin.
//
// A thread takes a strip of tiles, transforms it once, and then for each panel of 32 output
// channels multiplies and transforms back. The strip stays in cache. Weights are transformed a
// block at a time as they stream through: stored transformed, they would be four times the size,
// and slower to read than they are to recompute.

#include <omp.h>
#include <torch/csrc/inductor/aoti_torch/c/shim.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <memory>
#include <new>

#include "winograd_forms.h"  // generated from winograd.py: kPanel, the forms, with_form

namespace {

#ifndef WARMKILN_LANES
#if defined(__AVX512F__)
#define WARMKILN_LANES 16
#elif defined(__AVX2__)
#define WARMKILN_LANES 8
#else
#define WARMKILN_LANES 4
#endif
#endif

constexpr int kLanes = WARMKILN_LANES;
constexpr int kRows = kLanes == 16 ? 12 : 6;  // kRows x 2 sums fill the vector registers
constexpr int kLine = 16;                     // floats in a cache line
constexpr int kTaps = 9;
constexpr int64_t kStripTiles = 72;
constexpr int64_t kMaxDepth = 64;  // input channels to a block; a block stays in the L2 cache

using Vec = float __attribute__((vector_size(4 * kLanes)));
using UnalignedVec = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

inline Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
inline void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

struct Layer {
  const float *input, *weights, *bias;
  float* output;
  int64_t batch, height, width, channels, out_height, out_width, out_channels;
};

struct Tile {
  int64_t image, row, column;
};

// to = matrix * from. Fully unrolled, so that the matrix's zeros and ones cost nothing.
template <int To, int From>
__attribute__((always_inline)) inline void mix(const float (&matrix)[To][From],
                                               const Vec (&from)[From], Vec (&to)[To]) {
#pragma GCC unroll 8
  for (int i = 0; i < To; ++i) {
    Vec sum = -Vec{};
#pragma GCC unroll 8
    for (int j = 0; j < From; ++j)
      if (matrix[i][j] != 0) sum += matrix[i][j] * from[j];
    to[i] = sum;
  }
}

// sums[Rows][2 vectors] (+)= tiles[Rows][depth] * weights[depth][2 vectors]
template <int Rows>
inline void multiply_rows(const float* tiles, const float* weights, float* sums, int64_t depth,
                          bool add, const char* upcoming, int64_t upcoming_step) {
  Vec left[Rows], right[Rows];
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r) {
    left[r] = add ? load(sums + r * kPanel) : Vec{};
    right[r] = add ? load(sums + r * kPanel + kLanes) : Vec{};
  }
  for (int64_t k = 0; k < depth; k += 4, tiles += 4, weights += 4 * kPanel) {
    __builtin_prefetch(upcoming, 0, 2);
    upcoming += upcoming_step;
#pragma GCC unroll 4
    for (int u = 0; u < 4; ++u) {
      const Vec w0 = load(weights + u * kPanel), w1 = load(weights + u * kPanel + kLanes);
#pragma GCC unroll 12
      for (int r = 0; r < Rows; ++r) {
        const float value = tiles[r * kMaxDepth + u];
        left[r] += value * w0;
        right[r] += value * w1;
      }
    }
  }
#pragma GCC unroll 12
  for (int r = 0; r < Rows; ++r) {
    store(sums + r * kPanel, left[r]);
    store(sums + r * kPanel + kLanes, right[r]);
  }
}

template <int Rows = kRows, typename... Arguments>
inline void multiply_up_to(int64_t rows, Arguments... arguments) {
  if (rows >= Rows) return multiply_rows<Rows>(arguments...);
  if constexpr (Rows > 1) multiply_up_to<Rows - 1>(rows, arguments...);
}

// One block of weights against every tile of the strip. Meanwhile `upcoming_floats` are prefetched.
void multiply(const float* tiles, int64_t count, const float* weights, int64_t depth, float* sums,
              bool add, const float* upcoming_floats, int64_t upcoming_count) {
  const int64_t passes = ceil_div(count, kRows) * (kPanel / (2 * kLanes));
  const int64_t step = ceil_div(sizeof(float) * upcoming_count, passes * depth / 4);
  const char* upcoming = reinterpret_cast<const char*>(upcoming_floats);
  for (int64_t row = 0; row < count; row += kRows)
    for (int column = 0; column < kPanel; column += 2 * kLanes, upcoming += step * depth / 4)
      multiply_up_to(count - row, tiles + row * kMaxDepth, weights + column,
                     sums + row * kPanel + column, depth, add, upcoming, step);
}

template <typename Form>
class Convolution {
  static constexpr int kIn = Form::kIn, kPoints = Form::kPoints, kOut = Form::kOut;

 public:
  explicit Convolution(const Layer& layer)
      : layer_(layer),
        tile_rows_(ceil_div(layer.out_height, kOut)),
        tile_columns_(ceil_div(layer.out_width, kOut)),
        depth_(kMaxDepth) {
    while (layer.channels % depth_) depth_ -= kLine;
  }

  void run() const {
    const int64_t threads = omp_get_max_threads();
    const int64_t tiles = layer_.batch * tile_rows_ * tile_columns_;
    const int64_t panels = layer_.out_channels / kPanel;
    const int64_t strip = ceil_div(ceil_div(tiles, ceil_div(tiles, kStripTiles)), kRows) * kRows;
    const int64_t strips = ceil_div(tiles, strip);
    // The odd line keeps the planes from sharing cache sets.
    const int64_t tile_plane = layer_.channels / depth_ * strip * kMaxDepth + kLine;
    const int64_t sum_plane = strip * kPanel + kLine;
    const int64_t weight_plane = depth_ * kPanel + kLine;
    const int64_t share = kPoints * kPoints * (tile_plane + sum_plane + weight_plane);
    const std::unique_ptr<Line[]> scratch(new Line[threads * share / kLine]);
#pragma omp parallel num_threads(threads)
    {
      float* transformed = scratch[omp_get_thread_num() * share / kLine].values;
      float* sums = transformed + kPoints * kPoints * tile_plane;
      float* weights = sums + kPoints * kPoints * sum_plane;
      int64_t held = -1;
      // A static schedule gives a thread neighbouring panels, which share their strip.
#pragma omp for schedule(static)
      for (int64_t job = 0; job < strips * panels; ++job) {
        const int64_t first = job / panels * strip, panel = job % panels;
        const int64_t count = std::min(strip, tiles - first);
        if (held != first)
          for (int64_t t = 0; t < count; ++t)
            transform_input(locate(first + t), transformed + t * kMaxDepth, tile_plane,
                            strip * kMaxDepth);
        held = first;
        const float* taps = layer_.weights + panel * layer_.channels * kTaps * kPanel;
        const int64_t block_taps = depth_ * kTaps * kPanel;
        for (int64_t block = 0; block * depth_ < layer_.channels; ++block, taps += block_taps) {
          transform_weights(taps, weights, weight_plane);
          for (int point = 0; point < kPoints * kPoints; ++point)
            multiply(transformed + point * tile_plane + block * strip * kMaxDepth, count,
                     weights + point * weight_plane, depth_, sums + point * sum_plane, block > 0,
                     taps + block_taps + point * block_taps / (kPoints * kPoints),
                     block_taps / (kPoints * kPoints));
        }
        for (int64_t t = 0; t < count; ++t)
          transform_output(locate(first + t), sums + t * kPanel, sum_plane, panel * kPanel);
      }
    }
  }

 private:
  struct alignas(4 * kLine) Line {
    float values[kLine];
  };

  Tile locate(int64_t index) const {
    return {index / (tile_rows_ * tile_columns_), index / tile_columns_ % tile_rows_,
            index % tile_columns_};
  }

  void transform_weights(const float* taps, float* to, int64_t plane) const {
    for (int64_t k = 0; k < depth_; ++k, taps += kTaps * kPanel, to += kPanel)
      for (int c = 0; c < kPanel; c += kLanes) {
        Vec half[3][kPoints];
#pragma GCC unroll 3
        for (int j = 0; j < 3; ++j) {
          Vec column[3];
          for (int i = 0; i < 3; ++i) column[i] = load(taps + (i * 3 + j) * kPanel + c);
          mix(Form::kWeight, column, half[j]);
        }
#pragma GCC unroll 8
        for (int i = 0; i < kPoints; ++i) {
          Vec row[] = {half[0][i], half[1][i], half[2][i]}, mixed[kPoints];
          mix(Form::kWeight, row, mixed);
          for (int j = 0; j < kPoints; ++j) store(to + (i * kPoints + j) * plane + c, mixed[j]);
        }
      }
  }

  void transform_input(Tile tile, float* to, int64_t plane, int64_t block_stride) const {
    constexpr int stride = kOut / Form::kScale;
    const float* pixels[kIn][kIn];  // null where the tile overhangs the picture
    for (int i = 0; i < kIn; ++i)
      for (int j = 0; j < kIn; ++j) {
        const int64_t y = tile.row * stride + i - 1, x = tile.column * stride + j - 1;
        const bool inside = y >= 0 && y < layer_.height && x >= 0 && x < layer_.width;
        const int64_t at = ((tile.image * layer_.height + y) * layer_.width + x) * layer_.channels;
        pixels[i][j] = inside ? layer_.input + at : nullptr;
      }
    for (int64_t start = 0; start < layer_.channels; start += depth_, to += block_stride)
      for (int64_t c = 0; c < depth_; c += kLanes) {
        Vec half[kIn][kPoints];
        for (int i = 0; i < kIn; ++i) {
          Vec row[kIn];
          for (int j = 0; j < kIn; ++j)
            row[j] = pixels[i][j] ? load(pixels[i][j] + start + c) : Vec{};
          mix(Form::kInput, row, half[i]);
        }
        for (int j = 0; j < kPoints; ++j) {
          Vec column[kIn], mixed[kPoints];
          for (int i = 0; i < kIn; ++i) column[i] = half[i][j];
          mix(Form::kInput, column, mixed);
          for (int i = 0; i < kPoints; ++i) store(to + (i * kPoints + j) * plane + c, mixed[i]);
        }
      }
  }

  void transform_output(Tile tile, const float* sums, int64_t plane, int64_t channel) const {
    const int64_t top = tile.row * kOut, left = tile.column * kOut;
    const int64_t rows = layer_.out_height - top, columns = layer_.out_width - left;
    const int64_t pixel = (tile.image * layer_.out_height + top) * layer_.out_width + left;
    float* corner = layer_.output + pixel * layer_.out_channels + channel;
    for (int c = 0; c < kPanel; c += kLanes) {
      const Vec bias = load(layer_.bias + channel + c);
      Vec half[kPoints][kOut];
      for (int i = 0; i < kPoints; ++i) {
        Vec row[kPoints];
        for (int j = 0; j < kPoints; ++j) row[j] = load(sums + (i * kPoints + j) * plane + c);
        mix(Form::kOutput, row, half[i]);
      }
      for (int j = 0; j < kOut && j < columns; ++j) {
        Vec column[kPoints], mixed[kOut];
        for (int i = 0; i < kPoints; ++i) column[i] = half[i][j];
        mix(Form::kOutput, column, mixed);
        for (int i = 0; i < kOut && i < rows; ++i)
          store(corner + (i * layer_.out_width + j) * layer_.out_channels + c, mixed[i] + bias);
      }
    }
  }

  const Layer layer_;
  const int64_t tile_rows_, tile_columns_;
  int64_t depth_;  // input channels to a block of weights
};

// The data of a contiguous tensor, or null: AOTInductor itself checks no strides.
float* dense(AtenTensorHandle tensor) {
  bool contiguous = false;
  void* data = nullptr;
  if (aoti_torch_is_contiguous(tensor, &contiguous) || !contiguous) return nullptr;
  return aoti_torch_get_data_ptr(tensor, &data) ? nullptr : static_cast<float*>(data);
}

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_winograd_conv(AtenTensorHandle input,
                                                       AtenTensorHandle weights,
                                                       AtenTensorHandle bias, int64_t form,
                                                       AtenTensorHandle* result) {
  int64_t *in, *packed;
  if (aoti_torch_get_sizes(input, &in) || aoti_torch_get_sizes(weights, &packed) ||
      !dense(input) || !dense(weights) || !dense(bias) || in[3] != packed[1] || in[3] % kLine)
    return AOTI_TORCH_FAILURE;
  return with_form(form, [&](auto chosen) -> AOTITorchError {
    using Form = decltype(chosen);
    const int64_t out[] = {in[0], in[1] * Form::kScale, in[2] * Form::kScale, packed[0] * kPanel};
    const int64_t strides[] = {out[1] * out[2] * out[3], out[2] * out[3], out[3], 1};
    if (aoti_torch_empty_strided(4, out, strides, aoti_torch_dtype_float32(),
                                 aoti_torch_device_type_cpu(), 0, result))
      return AOTI_TORCH_FAILURE;
    try {
      Convolution<Form>({dense(input), dense(weights), dense(bias), dense(*result), in[0], in[1],
                         in[2], in[3], out[1], out[2], out[3]})
          .run();
    } catch (const std::bad_alloc&) {
      aoti_torch_delete_tensor_object(*result);
      return AOTI_TORCH_FAILURE;
    }
    return AOTI_TORCH_SUCCESS;
  });
}
