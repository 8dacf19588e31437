// Linear layers, with the layer norm before and the bias, gate or residual after. linear.py holds
// the PyTorch reference.
//
// A library packs the weights on every call, or needs a packed copy of them. Here the tokens are
// packed, and the weights are read row by row as they are stored, straight from their mapped file.
// An fp32 library also takes weights in bf16, and widens a few rows at a time.

#include <cmath>

#include "tensors.h"

namespace {

class Linear {
  static constexpr int64_t kGroup = kOnTiles ? 64 : 48;  // output channels turned back together
  static constexpr int64_t kHeldGroups = 8;  // whose sums wait in cache for the next input channels
  static constexpr int64_t kPackedWords = (kLanes == 16 ? 160 : 64) << 10;  // half an L2 cache
  static constexpr int64_t kFewestTokens = 64, kMostTokens = 256;

 public:
  const Element *input, *bias, *gain, *offset, *residual;
  std::vector<const char*> weights;
  Element* output;
  int64_t tokens, channels, outputs_each;
  float epsilon;
  bool gated, widens;
  const int64_t word_bytes = widens ? 2 : 4, row_bytes = channels / kInWord * word_bytes;

  void run(int64_t most_depth) const {
    const int64_t words = channels / kInWord;
    // A gate's sums would crowd the cache while they waited.
    const int64_t depth = gated ? words : even_part(words, most_depth, kLine);
    const int64_t fitting = std::clamp(kPackedWords / depth, kFewestTokens, kMostTokens);
    const int64_t block = even_part(tokens, fitting / kWide * kWide, kWide);
    const int64_t blocks = ceil_div(tokens, block);
    const int64_t groups_each = ceil_div(outputs_each, kGroup);
    const int64_t groups = groups_each * weights.size();
    const int64_t slices = std::min(groups, ceil_div(2 * omp_get_max_threads(), blocks));
    const int64_t held = depth < words ? kHeldGroups : 1, group_sums = (1 + gated) * kGroup * block;
    on_all_threads((words + 2) * block + held * group_sums + kRows * depth, [&](float* packed) {
      float *moments = packed + words * block, *all_sums = moments + 2 * block;
      float* wide = all_sums + held * group_sums;
#pragma omp for schedule(dynamic)
      for (int64_t job = 0; job < blocks * slices; ++job) {
        const int64_t first = job / slices * block, slice = job % slices;
        const int64_t count = std::min(block, tokens - first);
        const int64_t begin = groups * slice / slices, end = groups * (slice + 1) / slices;
        if (gain) measure(first, count, moments);
        for (int64_t base = begin; base < end; base += held)
          for (int64_t start = 0; start < words; start += depth) {
            const int64_t span = std::min(depth, words - start);
            float* part = packed + start * block;
            if (base == begin) pack(first, count, start, span, moments, part);
            for (int64_t g = base; g < std::min(base + held, end); ++g) {
              const int64_t row = g % groups_each * kGroup;
              const int64_t rows = std::min(kGroup, outputs_each - row);
              const char* weight = weights[g / groups_each] + row * row_bytes + start * word_bytes;
              const char* gate = weight + outputs_each * row_bytes;
              const char* next = weight + kGroup * row_bytes;
              float *sums = all_sums + (g - base) * group_sums, *gates = sums + kGroup * block;
              multiply(weight, rows, gated ? gate : next, part, span, count, sums, start > 0, wide);
              if (gated) multiply(gate, rows, next, part, span, count, gates, false, wide);
              if (start + span == words)
                unpack(sums, gates, first, count, g / groups_each * outputs_each + row, rows);
            }
          }
      }
    });
  }

 private:
  // Each token's mean, and the inverse of its deviation.
  void measure(int64_t first, int64_t count, float* moments) const {
    for (int64_t t = 0; t < count; ++t) {
      const Element* token = input + (first + t) * channels;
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
    for (int64_t t = 0; t < round_up(count, kWide); t += kLanes) {
      float* to = packed + t / kWide * span * kWide + t % kWide;
      for (int64_t word = start; word < start + span; word += kLanes, to += kLanes * kWide) {
        Vec square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i) {
          const int64_t at = std::min(t + i, count - 1), c = word * kInWord;
          const Element* from = input + (first + at) * channels + c;
          if (!gain) {
            square[i] = load(words_of(from));
            continue;
          }
          UNROLLED for (int j = 0; j < kInWord * kLanes; j += kLanes) {
            const Vec normed = (load(from + j) - moments[2 * at]) * moments[2 * at + 1];
            store(elements_of(reinterpret_cast<float*>(square + i)) + j,
                  normed * load(gain + c + j) + load(offset + c + j));
          }
        }
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i) store(to + i * kWide, square[i]);
      }
    }
  }

  void widen(const char* weight, int64_t rows, int64_t span, float* to) const {
    for (int64_t row = 0; row < rows; ++row, weight += row_bytes, to += span)
      for (int64_t c = 0; c < span; c += kLanes)
        store(to + c, load(reinterpret_cast<const Bf16*>(weight) + c));
  }

  // Panels of [kGroup][kWide tokens]. Each panel's pass fetches its share of the next rows.
  __attribute__((noinline)) void multiply(const char* weight, int64_t rows, const char* next,
                                          const float* packed, int64_t span, int64_t count,
                                          float* to, bool add, float* wide) const {
    constexpr int64_t kStep = kOnTiles ? 2 * kTile : kRows;
    const int64_t panels = ceil_div(count, kWide), stride = widens ? span : channels / kInWord;
    const int64_t row_bytes = this->row_bytes, word_bytes = this->word_bytes;
    for (int64_t row = 0; row < rows; row += kStep, weight += kStep * row_bytes) {
      const int64_t height = std::min(kStep, rows - row);
      const char* upcoming = row + kStep < rows ? weight + kStep * row_bytes : next;
      if (widens) widen(weight, height, span, wide);
      const float* left = widens ? wide : reinterpret_cast<const float*>(weight);
      for (int64_t panel = 0; panel < panels; ++panel) {
        const float* values = packed + panel * span * kWide;
        const char *from = upcoming + panel * row_bytes, *end = upcoming + kStep * row_bytes;
        float* own = to + (panel * kGroup + row) * kWide;
        const auto fetch_rows = [&](int64_t line) __attribute__((always_inline)) {
          for (const char* at = from; at < end; at += panels * row_bytes)
            fetch(at + line * word_bytes);
        };
        if constexpr (kOnTiles) {
          TileProduct{left, values, own, height, span, kWide, stride, kWide, add}.run(fetch_rows);
          continue;
        }
        with_sums<2, kNarrow>(height, [&](auto sums) __attribute__((always_inline)) {
          if (add) sums.read(own, kWide);
          for (int64_t line = 0; line < span; line += kLine) {
            fetch_rows(line);
#pragma GCC unroll 4
            for (int k = 0; k < kLine; ++k)
              sums.add(left + line + k, stride, values + (line + k) * kWide);
          }
          sums.write(own, kWide);
        });
      }
    }
  }

  void unpack(const float* sums, const float* gates, int64_t first, int64_t count, int64_t channel,
              int64_t rows) const {
    const int64_t width = outputs_each * weights.size();
    for (int64_t t = 0; t < count; t += kLanes)
      for (int64_t row = 0; row < rows; row += kLanes) {
        const int64_t from = (t / kWide * kGroup + row) * kWide + t % kWide;
        const auto bias_of = [&](int64_t i) { return bias ? float(bias[channel + row + i]) : 0.f; };
        Vec square[kLanes];
        UNROLLED for (int i = 0; i < kLanes; ++i)
          square[i] = load(sums + from + i * kWide) + bias_of(i);
        if (gated) {
          UNROLLED for (int i = 0; i < kLanes; ++i)
            square[i] *= gelu(load(gates + from + i * kWide) + bias_of(width + i));
        }
        transpose(square);
        UNROLLED for (int i = 0; i < kLanes; ++i)
          if (t + i < count) {
            const int64_t at = (first + t + i) * width + channel + row;
            store(output + at, residual ? square[i] + load(residual + at) : square[i]);
            // The next group's lines: their stride is too long for the processor to foresee.
            fetch(output + at + kGroup);
            if (residual) fetch(residual + at + kGroup);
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
    const Dense in(tokens), biases(bias), gains(gain), offsets(offset), added(residual);
    const bool widens = !kNarrow && holds<Bf16>(weight);
    const int64_t channels = in.last();
    int64_t rows = 0;
    std::vector<const char*> weights;
    const auto take = [&](auto one) {
      if (!rows) rows = one.sizes[0];
      require(one.absent_or_holds(rows * channels));
      if (one.data) weights.push_back(reinterpret_cast<const char*>(one.data));
    };
    for (AtenTensorHandle* one : {&weight, second, third})
      widens ? take(DenseOf<Bf16>(one)) : take(Dense(one));
    const int64_t each = gated ? rows / 2 : rows, width = each * weights.size();
    require(channels % (kLine * kInWord) == 0 && each % kLine == 0 && depth > 0 &&
            (!gated || weights.size() == 1) && biases.absent_or_holds(rows * weights.size()) &&
            gains.absent_or_holds(channels) && offsets.count == gains.count &&
            added.absent_or_holds(in.rows() * width));
    Fresh<> out(in.sizes_ending_in(width));
    Linear{in.data,   biases.data, gains.data, offsets.data,   added.data, weights, out.data,
           in.rows(), channels,    each,       float(epsilon), gated != 0, widens}
        .run(depth);
    return out.hand_over();
  });
}
