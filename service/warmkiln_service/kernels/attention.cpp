// Attention that never holds more than a block of its scores. attention.py holds the PyTorch twin.
//
// Each vector lane is one query. So the softmax needs no sums across lanes, and a head of any size
// fills the vectors: SD 1.5's 40 would otherwise waste part of each.

#include <cstring>

#include "tensors.h"

namespace {

// Where one of queries, keys and values lies in a tensor that may hold all three.
struct Heads {
  const float* data;
  int64_t tokens, stride;

  Heads(const Dense& tensor, int64_t start, int64_t batch, int64_t width) {
    require(tensor.rank == 3 && tensor.sizes[0] == batch && start >= 0 &&
            start + width <= tensor.last());
    data = tensor.data + start, tokens = tensor.sizes[1], stride = tensor.last();
  }
  const float* at(int64_t image, int64_t token) const {
    return data + (image * tokens + token) * stride;
  }
};

class Attention {
  static constexpr int64_t kKeys = 192;  // to a block; its scores stay in the L1 cache
  static constexpr int64_t kQueries = 128;

 public:
  Heads queries, keys, values;
  float* output;
  int64_t batch, heads, size;
  float scale;

  void run() const {
    const int64_t block = even_part(queries.tokens, kQueries, kWide);
    const int64_t blocks = ceil_div(queries.tokens, block);
    // A panel: its queries, its outputs, its highest scores and its total weights.
    const int64_t panel_floats = (2 * size + 2) * kWide, state = block / kWide * panel_floats;
    on_all_threads(kKeys * kWide + state + 2 * keys.tokens * size, [&](float* scores) {
      float *panels = scores + kKeys * kWide, *own_keys = panels + state;
      float* own_values = own_keys + keys.tokens * size;
      int64_t held = -1;
#pragma omp for schedule(guided)
      for (int64_t job = 0; job < batch * heads * blocks; ++job) {
        const int64_t image = job / blocks / heads, column = job / blocks % heads * size;
        const int64_t first = job % blocks * block, end = std::min(first + block, queries.tokens);
        if (std::exchange(held, job / blocks) != job / blocks)
          for (int64_t t = 0; t < keys.tokens; ++t) {
            std::memcpy(own_keys + t * size, keys.at(image, t) + column, size * sizeof(float));
            std::memcpy(own_values + t * size, values.at(image, t) + column, size * sizeof(float));
          }
        const auto each_panel = [&](auto use) {
          for (int64_t q = first; q < end; q += kWide)
            use(panels + (q - first) / kWide * panel_floats, q, std::min<int64_t>(kWide, end - q));
        };
        each_panel([&](float* panel, int64_t q, int64_t count) {
          begin(panel, queries.at(image, q) + column, count);
        });
        for (int64_t key = 0; key < keys.tokens; key += kKeys)
          each_panel([&](float* panel, int64_t, int64_t) {
            attend(panel, own_keys + key * size, own_values + key * size,
                   std::min(kKeys, keys.tokens - key), scores);
          });
        each_panel([&](float* panel, int64_t q, int64_t count) {
          finish(panel, output + (image * queries.tokens + q) * heads * size + column, count);
        });
      }
    });
  }

 private:
  void begin(float* panel, const float* from, int64_t count) const {
    std::fill_n(panel, (2 * size + 2) * kWide, 0.f);
    std::fill_n(panel + 2 * size * kWide, kWide, -__builtin_inff());
    const float factor = scale * kLog2E;
    for (int64_t q = 0; q < count; ++q, from += queries.stride)
      for (int64_t d = 0; d < size; ++d) panel[d * kWide + q] = from[d] * factor;
  }

  __attribute__((noinline)) void attend(float* panel, const float* block_keys,
                                        const float* block_values, int64_t count,
                                        float* scores) const {
    const int64_t size = this->size;
    float *outputs = panel + size * kWide, *highest = outputs + size * kWide;
    float* totals = highest + kWide;
    for (int64_t key = 0; key < count; key += kRows)
      with_sums<1>(count - key, [&](auto sums) __attribute__((always_inline)) {
        const float* rows = block_keys + key * size;
#pragma GCC unroll 4
        for (int64_t d = 0; d < size; ++d) sums.add(rows + d, size, panel + d * kWide);
        sums.write(scores + key * kWide, kWide);
      });
    for (int lane = 0; lane < kWide; lane += kLanes) {
      const Vec before = load(highest + lane);
      Vec top = before, other = before, total{};
      for (int64_t key = 0; key < count; key += 2) {
        top = larger(top, load(scores + key * kWide + lane));
        other = larger(other, load(scores + std::min(key + 1, count - 1) * kWide + lane));
      }
      top = larger(top, other);
#pragma GCC unroll 4
      for (float* at = scores + lane; at < scores + count * kWide; at += kWide) {
        const Vec weight = power_of_two(load(at) - top);
        store(at, weight);
        total += weight;
      }
      // What was summed under a lower top score shrinks to match.
      const Vec shrink = power_of_two(before - top);
      store(highest + lane, top);
      store(totals + lane, load(totals + lane) * shrink + total);
      for (float* at = outputs + lane; at < highest; at += kWide) store(at, load(at) * shrink);
    }
    // Equal rows: a short last one could not keep the multipliers busy.
    const int64_t passes = ceil_div(size, kRows);
    for (int64_t pass = 0; pass < passes; ++pass) {
      const int64_t d = size * pass / passes;
      with_sums<1>(size * (pass + 1) / passes - d, [&](auto sums) __attribute__((always_inline)) {
        sums.read(outputs + d * kWide, kWide);
        const float* row = block_values + d;
#pragma GCC unroll 4
        for (int64_t key = 0; key < count; ++key, row += size)
          sums.add(row, 1, scores + key * kWide);
        sums.write(outputs + d * kWide, kWide);
      });
    }
  }

  void finish(const float* panel, float* to, int64_t count) const {
    const float *outputs = panel + size * kWide, *totals = outputs + (size + 1) * kWide;
    for (int64_t q = 0; q < count; ++q, to += heads * size) {
      const float share = 1 / totals[q];
      for (int64_t d = 0; d < size; ++d) to[d] = outputs[d * kWide + q] * share;
    }
  }
};

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_block_attention(
    AtenTensorHandle queries, AtenTensorHandle keys, AtenTensorHandle values, int64_t query_start,
    int64_t key_start, int64_t value_start, int64_t heads, int64_t size, double scale,
    AtenTensorHandle* result) {
  return answer(result, [&] {
    const int64_t batch = Dense(queries).sizes[0], width = heads * size;
    const Heads q(Dense(queries), query_start, batch, width);
    const Heads k(Dense(keys), key_start, batch, width);
    const Heads v(Dense(values), value_start, batch, width);
    require(heads > 0 && size > 0 && k.tokens == v.tokens);
    Fresh out({batch, q.tokens, width});
    Attention{q, k, v, out.data, batch, heads, size, float(scale)}.run();
    return out.hand_over();
  });
}
