// Attention that never holds more than a block of its scores. attention.py holds its reference.
//
// Each vector lane is one query. So the softmax needs no sums across lanes, and a head of any size
// fills the vectors: SD 1.5's 40 would otherwise waste part of each.

#include <cstring>

#include "tensors.h"

namespace {

// Where one of queries, keys and values lies in a tensor that may hold all three.
struct Heads {
  const Element* data;
  int64_t tokens, stride;

  Heads(const Dense& tensor, int64_t start, int64_t batch, int64_t width) {
    require(tensor.rank == 3 && tensor.sizes[0] == batch && start >= 0 &&
            start + width <= tensor.last());
    data = tensor.data + start, tokens = tensor.sizes[1], stride = tensor.last();
  }
  const Element* at(int64_t image, int64_t token) const {
    return data + (image * tokens + token) * stride;
  }
};

class Attention {
  static constexpr int64_t kKeys = kLanes == 16 ? 96 : 192;  // a block's scores fit in L1
  static constexpr int64_t kQueries = 256;
  // What sizes are padded to, with zeros: a product's rows, and its depth in values.
  static constexpr int64_t kRowUnit = kOnTiles ? kTile : 1, kDepthUnit = kRowUnit * kInWord;
  static constexpr float kReach = 40;  // how far a score may be from its reference, in powers of 2

 public:
  Heads queries, keys, values;
  Element* output;
  int64_t batch, heads, size;
  float scale;
  const int64_t words = round_up(size, kDepthUnit) / kInWord, rows = round_up(size, kRowUnit);

  void run() const {
    const int64_t block = even_part(queries.tokens, kQueries, kWide);
    const int64_t blocks = ceil_div(queries.tokens, block);
    // A panel: its queries, its outputs, its reference scores and its total weights.
    const int64_t panel_floats = (words + rows + 2) * kWide, state = block / kWide * panel_floats;
    const int64_t padded = round_up(keys.tokens, kKeys);
    const int64_t head = padded * words + padded / kInWord * rows;
    on_all_threads(kKeys * kWide + state + head, [&](float* scores) {
      float *panels = scores + kKeys * kWide, *own_keys = panels + state;
      float* own_values = own_keys + padded * words;
      if (kNarrow) std::fill_n(own_keys, head, 0.f);
      int64_t held = -1;
#pragma omp for schedule(guided)
      for (int64_t job = 0; job < batch * heads * blocks; ++job) {
        const int64_t image = job / blocks / heads, column = job / blocks % heads * size;
        const int64_t first = job % blocks * block, end = std::min(first + block, queries.tokens);
        if (std::exchange(held, job / blocks) != job / blocks)
          gather(image, column, own_keys, elements_of(own_values));
        const auto each_panel = [&](auto use) {
          for (int64_t q = first; q < end; q += kWide)
            use(panels + (q - first) / kWide * panel_floats, q, std::min<int64_t>(kWide, end - q));
        };
        each_panel([&](float* panel, int64_t q, int64_t count) {
          begin(panel, queries.at(image, q) + column, count);
        });
        for (int64_t key = 0; key < keys.tokens; key += kKeys)
          each_panel([&](float* panel, int64_t, int64_t) {
            attend(panel, own_keys + key * words, own_values + key / kInWord * rows,
                   std::min(kKeys, keys.tokens - key), key == 0, scores);
          });
        each_panel([&](float* panel, int64_t q, int64_t count) {
          finish(panel, output + (image * queries.tokens + q) * heads * size + column, count);
        });
      }
    });
  }

 private:
  // One head's keys and values. In bf16 a word has two keys' values, so each block is transposed.
  void gather(int64_t image, int64_t column, float* to_keys, Element* to_values) const {
    for (int64_t t = 0; t < keys.tokens; ++t) {
      const Element* value = values.at(image, t) + column;
      std::memcpy(to_keys + t * words, keys.at(image, t) + column, size * sizeof(Element));
      if (!kNarrow) std::memcpy(to_values + t * size, value, size * sizeof(Element));
      Element* to = to_values + t / kKeys * kKeys * rows + t % kKeys;
      for (int64_t d = 0; d < size && kNarrow; ++d) to[d * kKeys] = value[d];
    }
  }

  // Calls use(row, query) for squares that cover a panel. The last overlaps if need be.
  template <typename Use>
  static ALWAYS_INLINE void each_square(int64_t height, int64_t count, Use use) {
    for (int64_t q = 0; q < count; q += kLanes)
      for (int64_t d = 0; d < height; d += kLanes) use(std::min(d, height - kLanes), q);
  }

  // The last query is repeated to fill the panel. To scale a bf16 query would round it again.
  void begin(float* panel, const Element* from, int64_t count) const {
    const int64_t whole = size / kInWord;
    std::fill_n(panel + whole * kWide, (words - whole + rows + 2) * kWide, 0.f);
    const float factor = kNarrow ? 1 : scale * kLog2E;
    const auto query = [&](int64_t q) { return from + std::min(q, count - 1) * queries.stride; };
    if (whole < kLanes || size % kInWord) {
      for (int64_t q = 0; q < kWide; ++q)
        for (int64_t d = 0; d < size; ++d)
          store_one(elements_of(panel + d / kInWord * kWide + q) + d % kInWord,
                    query(q)[d] * factor);
      return;
    }
    each_square(whole, kWide, [&](int64_t d, int64_t q) {
      Vec square[kLanes];
      UNROLLED for (int i = 0; i < kLanes; ++i) square[i] = load(words_of(query(q + i)) + d);
      transpose(square);
      UNROLLED for (int i = 0; i < kLanes; ++i)
        store(panel + (d + i) * kWide + q, kNarrow ? square[i] : square[i] * factor);
    });
  }

  // to[height][kWide] = left * right[depth][kWide]. A row of `left` has its words `step` apart.
  static ALWAYS_INLINE void multiply(const float* left, int64_t stride, int64_t step,
                                     int64_t height, int64_t depth, const float* right, float* to,
                                     bool add) {
    if constexpr (kOnTiles)
      return TileProduct{left, right, to, height, depth, kWide, stride, kWide, add}.run();
    // Equal rows: a short last one could not keep the multipliers busy.
    const int64_t passes = ceil_div(height, kRows), least = height / passes;
    for (int64_t pass = 0; pass < passes; ++pass) {
      const int64_t taken = least + (pass < height % passes);
      with_sums<1, kNarrow>(taken, [&](auto sums) __attribute__((always_inline)) {
        if (add) sums.read(to, kWide);
        const float* column = left;
#pragma GCC unroll 4
        for (int64_t k = 0; k < depth; ++k, column += step)
          sums.add(column, stride, right + k * kWide);
        sums.write(to, kWide);
      });
      left += taken * stride, to += taken * kWide;
    }
  }

  // weights = 2^(score - reference), with each query's highest score and the sum of its weights.
  __attribute__((noinline)) void weigh(const float* panel, const float* block_keys, int64_t count,
                                       const float* references, float* weights, float* highest,
                                       float* added) const {
    multiply(block_keys, words, 1, round_up(count, kRowUnit), words, panel, weights, false);
    const float factor = scale * kLog2E;
    for (int lane = 0; lane < kWide; lane += kLanes) {
      const Vec reference = load(references + lane);
      Vec top = splat(-__builtin_inff());
      Sums<1, 1, kNarrow> total{};
      float* own = weights + lane;
      const auto weight_of = [&](int64_t key) __attribute__((always_inline)) {
        const Vec score = kNarrow ? load(own + key * kWide) * factor : load(own + key * kWide);
        top = larger(top, score);
        return power_of_two(score - reference);
      };
      // The total is of the rounded weights, so that one which outweighs the rest is exact.
      const auto keep = [&](int64_t word, Vec weight) __attribute__((always_inline)) {
        const float ones = __builtin_bit_cast(float, kNarrow ? 0x3f803f80 : 0x3f800000);
        store(own + word * kWide, weight);
        total.add(&ones, 0, own + word * kWide);
      };
#pragma GCC unroll 4
      for (int64_t at = 0; at < count / kInWord; ++at)
        keep(at, kNarrow ? paired(weight_of(2 * at), weight_of(2 * at + 1)) : weight_of(at));
      if (count % kInWord) keep(count / 2, paired(weight_of(count - 1), Vec{}));
      store(highest + lane, top), total.write(added + lane, 0);
    }
    std::fill(weights + ceil_div(count, kInWord) * kWide,
              weights + round_up(count, kDepthUnit) / kInWord * kWide, 0.f);
  }

  // A softmax may subtract any reference that keeps its weights in range. So the block is weighed
  // in one pass against the reference so far, and again only if that proves too far off.
  __attribute__((noinline)) void attend(float* panel, const float* block_keys,
                                        const float* block_values, int64_t count, bool is_first,
                                        float* scores) const {
    float *outputs = panel + words * kWide, *references = outputs + rows * kWide;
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
    multiply(block_values, kNarrow ? kKeys / 2 : 1, kNarrow ? 1 : size, rows,
             round_up(count, kDepthUnit) / kInWord, scores, outputs, true);
  }

  void finish(const float* panel, Element* to, int64_t count) const {
    const float *outputs = panel + words * kWide, *totals = outputs + (rows + 1) * kWide;
    const int64_t stride = heads * size;
    if (size < kLanes) {
      for (int64_t q = 0; q < count; ++q)
        for (int64_t d = 0; d < size; ++d)
          store_one(to + q * stride + d, outputs[d * kWide + q] / totals[q]);
      return;
    }
    each_square(size, count, [&](int64_t d, int64_t q) {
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
    Fresh<> out({batch, q.tokens, width});
    Attention{q, k, v, out.data, batch, heads, size, float(scale)}.run();
    return out.hand_over();
  });
}
