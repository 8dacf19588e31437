// Tokens are turned by ConvRot's matrix and rounded to int8, with the norm or the gate before
// that. Each stays in cache from first to last. rounding.py holds the PyTorch references.

#include <cmath>

#include "rounded.h"

namespace {

constexpr int kInLine = kLine / kLanes;  // vectors

// The vector that has, in each lane, the value whose index in the line differs by `^ Mask`.
template <int Mask>
ALWAYS_INLINE Vec partner(const Vec (&line)[kInLine], int vector) {
  Bits lanes;
  UNROLLED for (int i = 0; i < kLanes; ++i) lanes[i] = i ^ (Mask % kLanes);
  return __builtin_shuffle(line[vector ^ (Mask / kLanes)], lanes);
}

// The matrix is a Kronecker power of one that works on four values, here `Stride` apart: each
// becomes half of their sum, less the one at the opposite place.
template <int Stride>
ALWAYS_INLINE void turn_fours(Vec (&line)[kInLine]) {
  Vec pairs[kInLine], turned[kInLine];
  UNROLLED for (int v = 0; v < kInLine; ++v) pairs[v] = line[v] + partner<Stride>(line, v);
  UNROLLED for (int v = 0; v < kInLine; ++v)
    turned[v] = .5f * (pairs[v] + partner<2 * Stride>(pairs, v)) - partner<3 * Stride>(line, v);
  UNROLLED for (int v = 0; v < kInLine; ++v) line[v] = turned[v];
}

void turn(float* values, int64_t count, int64_t group) {
  for (float* at = values; at < values + count; at += kLine) {
    Vec line[kInLine];
    UNROLLED for (int v = 0; v < kInLine; ++v) line[v] = load(at + v * kLanes);
    turn_fours<1>(line);
    if (group > 4) turn_fours<4>(line);
    UNROLLED for (int v = 0; v < kInLine; ++v) store(at + v * kLanes, line[v]);
  }
  for (int64_t stride = kLine; stride < group; stride *= 4)
    for (float* start = values; start < values + count; start += 4 * stride)
      for (float* at = start; at < start + stride; at += kLanes) {
        Vec four[4];
        UNROLLED for (int i = 0; i < 4; ++i) four[i] = load(at + i * stride);
        const Vec half = .5f * ((four[0] + four[1]) + (four[2] + four[3]));
        UNROLLED for (int i = 0; i < 4; ++i) store(at + i * stride, half - four[3 - i]);
      }
}

void round_row(const float* values, int64_t count, int8_t* to) {
  // Compared as integers, a NaN is the largest. So it reaches the scale, and then the result.
  uint32_t top = 0;
  for (int64_t c = 0; c < count; ++c)
    top = std::max(top, __builtin_bit_cast(uint32_t, values[c]) & 0x7fffffff);
  const float scale = std::max(__builtin_bit_cast(float, top) / 127, 1e-30f);
  constexpr float kRounder = 3 << 22;  // adding it leaves the nearest integer in the low bits
#pragma omp simd
  for (int64_t c = 0; c < count; ++c)
    to[c] = __builtin_bit_cast(uint32_t, values[c] / scale + kRounder);
  std::memset(to + count, 0, kScaleBytes);
  std::memcpy(to + count, &scale, sizeof(scale));
}

// read(token, row) writes a token's channels in fp32. `like` has a row for each token.
template <typename Read>
AtenTensorHandle round_all(const Dense& like, int64_t channels, int64_t group, Read read) {
  const bool is_a_power_of_4 = group >= 4 && !(group & (group - 1)) && group % 3 == 1;
  require(is_a_power_of_4 && channels % group == 0 && channels % kLine == 0);
  Fresh<int8_t> out(like.sizes_ending_in(channels + kScaleBytes));
  on_all_threads(channels, [&](float* row) {
#pragma omp for
    for (int64_t token = 0; token < like.rows(); ++token) {
      read(token, row);
      turn(row, channels, group);
      round_row(row, channels, out.data + token * (channels + kScaleBytes));
    }
  });
  return out.hand_over();
}

enum Norm { kNoNorm, kRmsNorm, kLayerNorm };
enum Activation { kSilu, kGelu, kGeluByTanh };

void normalise(float* row, int64_t channels, bool centres, float epsilon) {
  Vec sum{}, squares{};
  for (int64_t c = 0; c < channels && centres; c += kLanes) sum += load(row + c);
  const float mean = sum_of_lanes(sum) / channels;
  for (int64_t c = 0; c < channels; c += kLanes)
    squares += (load(row + c) - mean) * (load(row + c) - mean);
  const float factor = 1 / std::sqrt(sum_of_lanes(squares) / channels + epsilon);
  for (int64_t c = 0; c < channels; c += kLanes) store(row + c, (load(row + c) - mean) * factor);
}

void widen_row(const Element* from, int64_t count, float* to) {
  for (int64_t c = 0; c < count; c += kLanes) store(to + c, load(from + c));
}

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_rounded_tokens(AtenTensorHandle tokens,
                                                        AtenTensorHandle* gain,
                                                        AtenTensorHandle* offset, int64_t norm,
                                                        double epsilon, int64_t group,
                                                        AtenTensorHandle* result) {
  return answer(result, [&] {
    const Dense in(tokens);
    const int64_t channels = in.last();
    const Broadcast gains(gain, in.rows(), channels), offsets(offset, in.rows(), channels);
    require(norm >= kNoNorm && norm <= kLayerNorm);
    return round_all(in, channels, group, [&](int64_t token, float* row) {
      widen_row(in.data + token * channels, channels, row);
      if (norm != kNoNorm) normalise(row, channels, norm == kLayerNorm, epsilon);
      const float *times = gains.of(token), *plus = offsets.of(token);
      for (int64_t c = 0; c < channels && (times || plus); c += kLanes) {
        const Vec scaled = times ? load(row + c) * load(times + c) : load(row + c);
        store(row + c, plus ? scaled + load(plus + c) : scaled);
      }
    });
  });
}

extern "C" AOTITorchError aoti_torch_cpu_rounded_gate(AtenTensorHandle* leading,
                                                      AtenTensorHandle gates,
                                                      AtenTensorHandle* values, int64_t gate_start,
                                                      int64_t value_start, int64_t width,
                                                      int64_t activation, int64_t group,
                                                      AtenTensorHandle* result) {
  return answer(result, [&] {
    const Dense first(leading), gating(gates), gated(values);
    const int64_t before = first.data ? first.last() : 0;
    const auto has = [&](const Dense& tensor, int64_t start, int64_t count) {
      return !tensor.data ||
             (tensor.rows() == gating.rows() && start >= 0 && start + count <= tensor.last());
    };
    require(has(first, 0, before) && has(gating, gate_start, width) &&
            has(gated, value_start, width) && width > 0 && width % kLine == 0 &&
            activation >= kSilu && activation <= kGeluByTanh);
    return round_all(gating, before + width, group, [&](int64_t token, float* row) {
      widen_row(first.data + token * before, before, row);
      const Element* gate = gating.data + token * gating.last() + gate_start;
      const Element* value = gated.data ? gated.data + token * gated.last() + value_start : nullptr;
      for (int64_t c = 0; c < width; c += kLanes) {
        const Vec x = load(gate + c);
        const Vec open = activation == kSilu   ? silu(x)
                         : activation == kGelu ? gelu(x)
                                               : gelu_by_tanh(x);
        store(row + before + c, value ? open * load(value + c) : open);
      }
    });
  });
}
