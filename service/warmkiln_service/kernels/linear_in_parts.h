// A linear layer by Strassen's products of its parts, or in one part if it is small. As in
// linear.cpp, each lane is a token, and the weights are read as they are stored.
//
// `Operands` says how values become words, and how words are multiplied: see int8/product.cpp and
// strassen.cpp.
#pragma once

#include "part_products.h"
#include "tensors.h"

namespace {

// What is known of a token before it is packed.
struct Measured {
  float scale;     // of its results
  uint32_t extra;  // for `Operands` alone
};

template <typename Operands>
class LinearInParts {
  using Sum = typename Operands::Sum;
  static constexpr int kValuesInWord = Operands::kValuesInWord;
  static constexpr int64_t kStep = Operands::kUsesTiles ? 2 * kTile : kRows;  // rows of weights
  static constexpr int64_t kRowUnit = Operands::kUsesTiles ? 32 : 48;
  static constexpr int64_t kMostRows = 192, kMostTokens = 192;  // of a part
  static constexpr int64_t kMostDepth = 768;  // so that a step's weights stay in L1
  static constexpr int64_t kStaged = kMostDepth + kLine;  // rows then fall in other sets of it

 public:
  Operands operands;
  const Element *bias, *residual;
  Broadcast gate;
  Element* output;
  int64_t tokens, channels, outputs;

  // A job is a block of tokens and a chunk of outputs. Both, and the channels, have `parts` parts.
  const int levels = strassen_levels(), parts = 1 << levels;
  const std::vector<PartProduct> products = part_products(levels);
  const int64_t part_tokens = even_part(ceil_div(tokens, parts), kMostTokens, kWide);
  const int64_t part_rows = even_part(ceil_div(outputs, parts), kMostRows, kRowUnit);
  const int64_t part_channels = channels / parts, panels = part_tokens / kWide;
  const int64_t words = round_up(ceil_div(part_channels, kValuesInWord), kLine);
  const int64_t depth = even_part(words, kMostDepth, kLine);
  const int64_t part_sums = part_tokens * part_rows;

  void run() const {
    const int64_t block = parts * part_tokens, chunk = parts * part_rows;
    const int64_t blocks = ceil_div(tokens, block), chunks = ceil_div(outputs, chunk);
    // All threads share the packed tokens. No more are packed at once than keep them busy.
    const int64_t at_once = std::min(blocks, ceil_div(4 * omp_get_max_threads(), chunks));
    const int64_t count = products.size(), block_words = count * words * part_tokens;
    const Fresh<float> packed({at_once, block_words}), moments({at_once, 2 * block});
    on_all_threads(kStep * kStaged + parts * parts * part_sums, [&](float* staged) {
      float* sums = staged + kStep * kStaged;
      for (int64_t base = 0; base < blocks; base += at_once) {
        const int64_t present = std::min(at_once, blocks - base);
#pragma omp for collapse(2) schedule(dynamic)
        for (int64_t b = 0; b < present; ++b)
          for (int64_t t = 0; t < part_tokens; t += kLanes) {
            float* own = moments.data + b * 2 * block;
            measure((base + b) * block, t, own);
            for (int64_t p = 0; p < count; ++p)
              pack(products[p].tokens, (base + b) * block, t, own,
                   packed.data + b * block_words + p * words * part_tokens);
          }
#pragma omp for collapse(2) schedule(dynamic)
        for (int64_t b = 0; b < present; ++b)
          for (int64_t first = 0; first < outputs; first += chunk) {
            const int64_t rows = round_up(ceil_div(std::min(chunk, outputs - first), parts), kLine);
            std::fill_n(sums, parts * parts * part_sums, 0.f);
            const float* values = packed.data + b * block_words;
            for (int64_t p = 0; p < count; ++p)
              for (int64_t start = 0; start < words; start += depth)
                multiply({p, start, 0}, first, rows, values + (p * words + start) * part_tokens,
                         staged, sums);
            unpack(sums, moments.data + b * 2 * block, (base + b) * block, first, rows);
          }
      }
    });
  }

 private:
  // Where `multiply` is in a job.
  struct Place {
    int64_t product, start, row;
  };

  // A part must be large enough for its product to outweigh the sums.
  int strassen_levels() const {
    int found = 0;
    while (Operands::kAdds && found < 2 && tokens >> found >= 128 && outputs >> found >= 1024 &&
           channels >> found >= 1024 && (channels >> found) % 128 == 0)
      ++found;
    return found;
  }

  // The last token is repeated to fill the last block, and so is the last row of weights.
  int64_t token_at(int64_t at) const { return std::min(at, tokens - 1); }
  const char* weights_of(const Term& term, int64_t first, int64_t rows, int64_t row) const {
    const int64_t at = std::min(first + term.column * rows + row, outputs - 1);
    return operands.weight_at(at * channels + term.row * part_channels);
  }

  // A vector of tokens in each part. `moments` has a block's scales, and then its extras.
  void measure(int64_t first, int64_t t, float* moments) const {
    for (int64_t part = 0; part < parts; ++part)
      for (int64_t at = part * part_tokens + t, end = at + kLanes; at < end; ++at) {
        const Measured found = operands.measure(token_at(first + at));
        moments[at] = found.scale;
        std::memcpy(moments + parts * part_tokens + at, &found.extra, sizeof(found.extra));
      }
  }

  // Calls use(count, sum), where sum(read) adds up read(term) with their signs. The count is a
  // type. A term that is alone is never negative.
  template <typename Use>
  static ALWAYS_INLINE void with_terms(const Terms& terms, Use use) {
    Vec signs[4] = {};
    for (int i = 0; i < terms.count; ++i) signs[i] = Operands::sign(terms.each[i].sign);
    const auto with = [&](auto count) __attribute__((always_inline)) {
      use(count, [&](auto read) __attribute__((always_inline)) {
        if constexpr (count == 1) return read(0);
        Vec sum{};
        for (int i = 0; i < count; ++i) sum = Operands::plus(sum, read(i), signs[i]);
        return sum;
      });
    };
    if (!Operands::kAdds || terms.count == 1) return with(std::integral_constant<int, 1>{});
    if (terms.count == 2) return with(std::integral_constant<int, 2>{});
    with(std::integral_constant<int, 4>{});
  }

  // For each span of depth, panels of [span][kWide tokens].
  __attribute__((noinline)) void pack(const Terms& terms, int64_t first, int64_t t,
                                      const float* moments, float* packed) const {
    const char* from[kLanes][4];
    uint32_t extras[kLanes][4];
    for (int lane = 0; lane < kLanes; ++lane)
      for (int i = 0; i < terms.count; ++i) {
        const Term& term = terms.each[i];
        const int64_t at = term.row * part_tokens + t + lane;
        from[lane][i] = operands.token_at(token_at(first + at), term.column * part_channels);
        std::memcpy(&extras[lane][i], moments + parts * part_tokens + at, sizeof(uint32_t));
      }
    with_terms(terms, [&](auto, auto sum) __attribute__((always_inline)) {
      for (int64_t start = 0; start < words; start += depth) {
        const int64_t span = std::min(depth, words - start);
        float* to = packed + start * part_tokens + t / kWide * span * kWide + t % kWide;
        for (int64_t word = start; word < start + span; word += kLanes, to += kLanes * kWide) {
          const int64_t c = word * kValuesInWord;
          Vec square[kLanes];
          for (int lane = 0; lane < kLanes; ++lane)
            square[lane] = sum([&](int i) __attribute__((always_inline)) {
              return Operands::token_words(from[lane][i], c, part_channels - c, extras[lane][i]);
            });
          transpose(square);
          UNROLLED for (int i = 0; i < kLanes; ++i) store(to + i * kWide, square[i]);
        }
      }
    });
  }

  // A step's rows of weights, as words that are kStaged apart.
  __attribute__((noinline)) void stage(Place place, int64_t first, int64_t rows, int64_t span,
                                       float* to) const {
    const Terms& terms = products[place.product].weights;
    const Operands own = operands;  // which the stores below cannot change
    const int64_t start = place.start * kValuesInWord, width = part_channels;
    with_terms(terms, [&](auto count, auto sum) __attribute__((always_inline)) {
      for (int64_t r = 0; r < kStep; ++r, to += kStaged) {
        const char* from[4];
        for (int i = 0; i < count; ++i)
          from[i] = weights_of(terms.each[i], first, rows, place.row + r);
        for (int64_t word = 0; word < span; word += kLanes) {
          const int64_t c = start + word * kValuesInWord;
          store(to + word, sum([&](int i) __attribute__((always_inline)) {
                  return own.weight_words(from[i], c, width - c);
                }));
        }
      }
    });
  }

  // Where each row of weights starts that the step after `place` will read. Gives their count.
  int64_t upcoming(Place place, int64_t first, int64_t rows, const char** starts) const {
    if ((place.row += kStep) >= rows) place.row = 0, place.start += depth;
    if (place.start >= words) place.start = 0, ++place.product;
    if (place.product == int64_t(products.size())) return 0;
    const Terms& terms = products[place.product].weights;
    for (int64_t at = 0; at < kStep * terms.count; ++at)
      starts[at] = weights_of(terms.each[at / kStep], first, rows, place.row + at % kStep) +
                   place.start * kValuesInWord * operands.weight_bytes();
    return kStep * terms.count;
  }

  // Each part of the sums has panels of [part_rows][kWide tokens].
  __attribute__((noinline)) void multiply(Place place, int64_t first, int64_t rows,
                                          const float* packed, float* staged, float* sums) const {
    const int64_t span = std::min(depth, words - place.start);
    const int64_t word_bytes = kValuesInWord * operands.weight_bytes(), panels = this->panels;
    const Terms& results = products[place.product].results;
    const float* later = packed + span * part_tokens;  // the next call's tokens
    for (; place.row < rows; place.row += kStep) {
      stage(place, first, rows, span, staged);
      const char* next[4 * kStep];
      const int64_t next_rows = upcoming(place, first, rows, next);
      for (int64_t panel = 0; panel < panels; ++panel) {
        const float* values = packed + panel * span * kWide;
        float* own = sums + (panel * part_rows + place.row) * kWide;
        // Each panel's pass fetches its share of them, a line at a time.
        const auto fetch_rows = [&](int64_t word) __attribute__((always_inline)) {
          for (int64_t at = panel; at < next_rows; at += panels)
            fetch(next[at] + word * word_bytes);
        };
        if constexpr (Operands::kUsesTiles) {
          TileProductOf<true>{staged, values, own, kStep, span, kWide, kStaged, kWide, true}.run(
              fetch_rows);
          continue;
        }
        const auto part_of = [&](const Term& term) {
          return own + (term.row * parts + term.column) * part_sums;
        };
        for (int i = 0; i < results.count; ++i)
          UNROLLED for (int at = 0; at < kRows * kWide; at += kLine)
            fetch(part_of(results.each[i]) + at);
        Sum held[kRows][kVectors] = {};
        for (int64_t line = 0; line < span; line += kLine) {
          fetch_rows(line);
          fetch(later += kWide / 2);
#pragma GCC unroll 4
          for (int k = 0; k < kLine; ++k) {
            Sum lanes[kVectors];
            UNROLLED for (int v = 0; v < kVectors; ++v)
              lanes[v] = (Sum)load(values + (line + k) * kWide + v * kLanes);
            UNROLLED for (int r = 0; r < kRows; ++r)
              Operands::add_products(held[r], staged + r * kStaged + line + k, lanes);
          }
        }
        for (int i = 0; i < results.count; ++i) {
          const auto add = [&](int sign) __attribute__((always_inline)) {
            float* to = part_of(results.each[i]);
            UNROLLED for (int r = 0; r < kRows; ++r)
              UNROLLED for (int v = 0; v < kVectors; ++v, to += kLanes)
                store(to, (Vec)((Sum)load(to) + (sign > 0 ? held[r][v] : -held[r][v])));
          };
          results.each[i].sign > 0 ? add(1) : add(-1);
        }
      }
    }
  }

  void unpack(const float* sums, const float* moments, int64_t first_token, int64_t first,
              int64_t rows) const {
    const int64_t block = parts * part_tokens;
    for (int64_t t = 0; t < std::min(block, tokens - first_token); t += kLanes) {
      const int64_t inner = t % part_tokens;
      const float* panel = sums + t / part_tokens * parts * part_sums +
                           inner / kWide * part_rows * kWide + inner % kWide;
      const Vec token_scales = load(moments + t);
      const Bits extras = (Bits)load(moments + block + t);
      const float* gates[kLanes];
      for (int i = 0; i < kLanes; ++i) gates[i] = gate.of(first_token + t + i);
      for (int64_t part = 0, channel = first; part < parts; ++part)
        for (int64_t row = 0; row < rows && channel < outputs; row += kLanes, channel += kLanes) {
          Vec square[kLanes];
          UNROLLED for (int i = 0; i < kLanes; ++i) {
            const Sum sum = (Sum)load(panel + part * part_sums + (row + i) * kWide);
            square[i] = operands.scaled(sum, token_scales, extras, channel + i);
          }
          transpose(square);
          const Vec biases = bias ? load(bias + channel) : Vec{};
          UNROLLED for (int i = 0; i < kLanes; ++i)
            if (first_token + t + i < tokens) {
              const int64_t at = (first_token + t + i) * outputs + channel;
              Vec made = square[i] + biases;
              if (gate.data) made *= load(gates[i] + channel);
              store(output + at, residual ? made + load(residual + at) : made);
            }
        }
    }
  }
};

}  // namespace
