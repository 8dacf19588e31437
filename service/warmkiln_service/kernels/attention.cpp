// Attention that never holds more than a block of its scores. attention.py holds the PyTorch reference.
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
  static constexpr int64_t kKeys = kLanes == 16 ? 96 : 192;  // a block's scores fit in L1
  static constexpr int64_t kQueries = 256;
  static constexpr float kReach = 40;  // how far a score may be from its reference, in powers of 2

 public:
  Heads queries, keys, values;
  float* output;
  int64_t batch, heads, size;
  float scale;

  void run() const {
    const int64_t block = even_part(queries.tokens, kQueries, kWide);
    const int64_t blocks = ceil_div(queries.tokens, block);
    // A panel: its queries, its outputs, its reference scores and its total weights.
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
                   std::min(kKeys, keys.tokens - key), key == 0, scores);
          });
        each_panel([&](float* panel, int64_t q, int64_t count) {
          finish(panel, output + (image * queries.tokens + q) * heads * size + column, count);
        });
      }
    });
  }

 private:
  // Calls use(channel, query) for squares that cover a panel. The last overlaps if need be.
  template <typename Use>
  ALWAYS_INLINE void each_square(int64_t count, Use use) const {
    for (int64_t q = 0; q < count; q += kLanes)
      for (int64_t d = 0; d < size; d += kLanes) use(std::min(d, size - kLanes), q);
  }

  // The last query is repeated to fill the panel.
  void begin(float* panel, const float* from, int64_t count) const {
    std::fill_n(panel + size * kWide, (size + 2) * kWide, 0.f);
    const float factor = scale * kLog2E;
    const auto query = [&](int64_t q) { return from + std::min(q, count - 1) * queries.stride; };
    if (size < kLanes) {
      for (int64_t q = 0; q < kWide; ++q)
        for (int64_t d = 0; d < size; ++d) panel[d * kWide + q] = query(q)[d] * factor;
      return;
    }
    each_square(kWide, [&](int64_t d, int64_t q) {
      Vec square[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = load(query(q + i) + d) * factor;
      transpose(square);
      UNROLLED for (int i = 0; i < kLanes; ++i) store(panel + (d + i) * kWide + q, square[i]);
    });
  }

  // weights = 2^(score - reference), with each query's highest score and the sum of its weights.
  __attribute__((noinline)) void weigh(const float* panel, const float* block_keys, int64_t count,
                                       const float* references, float* weights, float* highest,
                                       float* added) const {
    const int64_t size = this->size;
    for (int64_t key = 0; key < count; key += kRows)
      with_sums<1>(count - key, [&](auto sums) __attribute__((always_inline)) {
        const float* rows = block_keys + key * size;
#pragma GCC unroll 4
        for (int64_t d = 0; d < size; ++d) sums.add(rows + d, size, panel + d * kWide);
        sums.write(weights + key * kWide, kWide);
      });
    for (int lane = 0; lane < kWide; lane += kLanes) {
      const Vec reference = load(references + lane);
      Vec top = splat(-__builtin_inff()), total{};
#pragma GCC unroll 4
      for (float* at = weights + lane; at < weights + count * kWide; at += kWide) {
        const Vec score = load(at), weight = power_of_two(score - reference);
        store(at, weight);
        top = larger(top, score), total += weight;
      }
      store(highest + lane, top), store(added + lane, total);
    }
  }

  // A softmax may subtract any reference that keeps its weights in range. So the block is weighed
  // in one pass against the reference so far, and again only if that proves too far off.
  __attribute__((noinline)) void attend(float* panel, const float* block_keys,
                                        const float* block_values, int64_t count, bool is_first,
                                        float* scores) const {
    const int64_t size = this->size;
    float *outputs = panel + size * kWide, *references = outputs + size * kWide;
    float *totals = references + kWide, highest[kWide], added[kWide];
    weigh(panel, block_keys, count, references, scores, highest, added);
    int far = 0;
    for (int q = 0; q < kWide; ++q)
      far |= (highest[q] - references[q] > kReach) | (is_first & (highest[q] < -kReach));
    if (far) {
      for (int lane = 0; lane < kWide; lane += kLanes) {
        const Vec before = load(references + lane), top = load(highest + lane);
        store(references + lane, is_first ? top : larger(before, top));
        const Vec shrink = power_of_two(smaller(Vec{}, before - top));
        store(totals + lane, load(totals + lane) * shrink);
        for (float* at = outputs + lane; at < references; at += kWide) store(at, load(at) * shrink);
      }
      weigh(panel, block_keys, count, references, scores, highest, added);
    }
    for (int q = 0; q < kWide; ++q) totals[q] += added[q];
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
    const int64_t stride = heads * size;
    if (size < kLanes) {
      for (int64_t q = 0; q < count; ++q)
        for (int64_t d = 0; d < size; ++d) to[q * stride + d] = outputs[d * kWide + q] / totals[q];
      return;
    }
    each_square(count, [&](int64_t d, int64_t q) {
      const Vec share = 1.f / load(totals + q);
      Vec square[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i)
        square[i] = load(outputs + (d + i) * kWide + q) * share;
      transpose(square);
      UNROLLED for (int i = 0; i < kLanes; ++i)
        if (q + i < count) store(to + (q + i) * stride + d, square[i]);
    });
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
