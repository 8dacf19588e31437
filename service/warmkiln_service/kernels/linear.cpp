// Linear layers, with the layer norm before and the bias, gate or residual after. linear.py holds
// the PyTorch reference.
//
// A library packs the weights on every call, or needs a packed copy of them. Here the tokens are
// packed, and the weights are read row by row as they are stored, straight from their mapped file.

#include <cmath>

#include "tensors.h"

namespace {

class Linear {
  static constexpr int64_t kGroup = 48;  // output channels that are turned back together
  static constexpr int64_t kPackedFloats = (kLanes == 16 ? 160 : 64) << 10;  // half an L2 cache
  static constexpr int64_t kFewestTokens = 64, kMostTokens = 256;

 public:
  const float *input, *bias, *gain, *offset, *residual;
  std::vector<const float*> weights;
  float* output;
  int64_t tokens, channels, outputs_each;
  float epsilon;
  bool gated;

  void run(int64_t most_depth) const {
    // The gate needs whole sums.
    const int64_t depth = gated ? channels : even_part(channels, most_depth, kLine);
    const int64_t fitting = std::clamp(kPackedFloats / depth, kFewestTokens, kMostTokens);
    const int64_t block = even_part(tokens, fitting / kWide * kWide, kWide);
    const int64_t blocks = ceil_div(tokens, block);
    const int64_t groups_each = ceil_div(outputs_each, kGroup);
    const int64_t groups = groups_each * weights.size();
    const int64_t slices = std::min(groups, ceil_div(2 * omp_get_max_threads(), blocks));
    on_all_threads((depth + 2 * kGroup + 2) * block, [&](float* packed) {
      float *sums = packed + depth * block, *gates = sums + kGroup * block;
      float* moments = gates + kGroup * block;
#pragma omp for schedule(dynamic)
      for (int64_t job = 0; job < blocks * slices; ++job) {
        const int64_t first = job / slices * block, slice = job % slices;
        const int64_t count = std::min(block, tokens - first);
        if (gain) measure(first, count, moments);
        for (int64_t start = 0; start < channels; start += depth) {
          const int64_t span = std::min(depth, channels - start);
          pack(first, count, start, span, moments, packed);
          for (int64_t g = groups * slice / slices; g < groups * (slice + 1) / slices; ++g) {
            const int64_t row = g % groups_each * kGroup;
            const int64_t rows = std::min(kGroup, outputs_each - row);
            const float* weight = weights[g / groups_each] + row * channels + start;
            const float* gate = weight + outputs_each * channels;
            const float* next = weight + kGroup * channels;
            multiply(weight, rows, gated ? gate : next, packed, span, count, sums);
            if (gated) multiply(gate, rows, next, packed, span, count, gates);
            unpack(sums, gates, first, count, g / groups_each * outputs_each + row, rows, start);
          }
        }
      }
    });
  }

 private:
  // Each token's mean, and the inverse of its deviation.
  void measure(int64_t first, int64_t count, float* moments) const {
    for (int64_t t = 0; t < count; ++t) {
      const float* token = input + (first + t) * channels;
      Vec sum{}, squares{};
      for (int64_t c = 0; c < channels; c += kLanes) sum += load(token + c);
      const float mean = moments[2 * t] = sum_of_lanes(sum) / channels;
      for (int64_t c = 0; c < channels; c += kLanes)
        squares += (load(token + c) - mean) * (load(token + c) - mean);
      moments[2 * t + 1] = 1 / std::sqrt(sum_of_lanes(squares) / channels + epsilon);
    }
  }

  // Panels of [span][kWide tokens]. The last token is repeated to fill the last panel.
  void pack(int64_t first, int64_t count, int64_t start, int64_t span, const float* moments,
            float* packed) const {
    for (int64_t t = 0; t < ceil_div(count, kWide) * kWide; t += kLanes) {
      float* to = packed + t / kWide * span * kWide + t % kWide;
      for (int64_t c = start; c < start + span; c += kLanes, to += kLanes * kWide) {
        Vec square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          const int64_t at = std::min(t + i, count - 1);
          square[i] = load(input + (first + at) * channels + c);
          if (gain)
            square[i] = (square[i] - moments[2 * at]) * moments[2 * at + 1] * load(gain + c) +
                        load(offset + c);
        }
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i) store(to + i * kWide, square[i]);
      }
    }
  }

  // Panels of [kGroup][kWide tokens]. Each panel's pass fetches its share of the next rows.
  __attribute__((noinline)) void multiply(const float* weight, int64_t rows, const float* next,
                                          const float* packed, int64_t span, int64_t count,
                                          float* to) const {
    const int64_t panels = ceil_div(count, kWide), stride = channels;
    for (int64_t row = 0; row < rows; row += kRows, weight += kRows * stride) {
      const float* upcoming = row + kRows < rows ? weight + kRows * stride : next;
      for (int64_t panel = 0; panel < panels; ++panel)
        with_sums<2>(rows - row, [&](auto sums) __attribute__((always_inline)) {
          const float* values = packed + panel * span * kWide;
          const float *from = upcoming + panel * stride, *end = upcoming + kRows * stride;
          for (int64_t line = 0; line < span; line += kLine) {
            for (const float* at = from; at < end; at += panels * stride)
              fetch(at + line);
#pragma GCC unroll 4
            for (int k = 0; k < kLine; ++k)
              sums.add(weight + line + k, stride, values + (line + k) * kWide);
          }
          sums.write(to + (panel * kGroup + row) * kWide, kWide);
        });
    }
  }

  void unpack(const float* sums, const float* gates, int64_t first, int64_t count, int64_t channel,
              int64_t rows, int64_t start) const {
    const int64_t width = outputs_each * weights.size();
    const float* addend = start ? output : residual;
    for (int64_t t = 0; t < count; t += kLanes)
      for (int64_t row = 0; row < rows; row += kLanes) {
        const int64_t from = (t / kWide * kGroup + row) * kWide + t % kWide;
        const float* biases = bias && !start ? bias + channel + row : nullptr;
        Vec square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i)
          square[i] = load(sums + from + i * kWide) + (biases ? biases[i] : 0.f);
        if (gated) {
          UNROLLED for (int i = 0; i < kLanes; ++i)
            square[i] *= gelu(load(gates + from + i * kWide) + (biases ? biases[width + i] : 0.f));
        }
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i)
          if (t + i < count) {
            const int64_t at = (first + t + i) * width + channel + row;
            store(output + at, addend ? square[i] + load(addend + at) : square[i]);
            // The next group's lines: their stride is too long for the processor to foresee.
            fetch(output + at + kGroup);
            if (addend) fetch(addend + at + kGroup);
          }
      }
  }
};

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_fused_linear(
    AtenTensorHandle tokens, AtenTensorHandle weight, AtenTensorHandle* second,
    AtenTensorHandle* third, AtenTensorHandle* bias, AtenTensorHandle* gain,
    AtenTensorHandle* offset, AtenTensorHandle* residual, double epsilon, int32_t gated,
    int64_t depth, AtenTensorHandle* result) {
  return answer(result, [&] {
    const Dense in(tokens), first(weight), biases(bias), gains(gain), offsets(offset);
    const Dense added(residual);
    const int64_t channels = in.last(), rows = first.sizes[0], each = gated ? rows / 2 : rows;
    std::vector<const float*> weights;
    for (const Dense& one : {first, Dense(second), Dense(third)}) {
      require(one.absent_or_holds(rows * channels));
      if (one.data) weights.push_back(one.data);
    }
    std::vector<int64_t> sizes(in.sizes, in.sizes + in.rank);
    sizes.back() = each * weights.size();
    require(channels % kLine == 0 && each % kLine == 0 && depth > 0 &&
            (!gated || weights.size() == 1) && biases.absent_or_holds(rows * weights.size()) &&
            gains.absent_or_holds(channels) && offsets.count == gains.count &&
            added.absent_or_holds(in.count / channels * sizes.back()));
    Fresh out(sizes);
    Linear{in.data,  biases.data,         gains.data, offsets.data, added.data,     weights,
           out.data, in.count / channels, channels,   each,         float(epsilon), gated != 0}
        .run(depth);
    return out.hand_over();
  });
}
