// Matrix products of words, with fp32 sums: in vector registers, or in AMX's tiles.
#pragma once

#include "elements.h"
#include "tiles.h"

namespace {

// Sums in registers. If Paired, both operands' words are pairs of bf16.
template <int Rows, int Vectors, bool Paired>
struct Sums {
  Vec held[Rows][Vectors];

  ALWAYS_INLINE void read(const float* from, int64_t stride) {
    UNROLLED for (int r = 0; r < Rows; ++r)
      UNROLLED for (int v = 0; v < Vectors; ++v) held[r][v] = load(from + r * stride + v * kLanes);
  }
  ALWAYS_INLINE void write(float* to, int64_t stride) const {
    UNROLLED for (int r = 0; r < Rows; ++r)
      UNROLLED for (int v = 0; v < Vectors; ++v) store(to + r * stride + v * kLanes, held[r][v]);
  }
  // Adds the outer product of a column of words, `stride` apart, and a row of vectors.
  ALWAYS_INLINE void add(const float* column, int64_t stride, const float* row) {
    if constexpr (Paired) return add_pairs(column, stride, row);
    Vec values[Vectors];
    UNROLLED for (int v = 0; v < Vectors; ++v) values[v] = load(row + v * kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r)
      UNROLLED for (int v = 0; v < Vectors; ++v) held[r][v] += column[r * stride] * values[v];
  }

 private:
  using Pair = uint32_t __attribute__((aligned(2), may_alias));

  ALWAYS_INLINE void add_pairs(const float* column, int64_t stride, const float* row) {
    const Pair* pairs = reinterpret_cast<const Pair*>(column);
    Vec values[Vectors];
#ifdef WARMKILN_HAS_BF16_INSTRUCTIONS
    UNROLLED for (int v = 0; v < Vectors; ++v) values[v] = load(row + v * kLanes);
    UNROLLED for (int r = 0; r < Rows; ++r) {
      const Bits each = Bits{} + pairs[r * stride];
      UNROLLED for (int v = 0; v < Vectors; ++v)
        held[r][v] = _mm512_dpbf16_ps(held[r][v], (__m512bh)each, (__m512bh)values[v]);
    }
#else
    UNROLLED for (int half = 0; half < 2; ++half) {
      const auto widened = [half](Bits two) { return (Vec)(half ? two & 0xffff0000 : two << 16); };
      // Or else the compiler keeps the first half's loads for the second, and spills the sums.
      asm("" : "+r"(pairs), "+r"(row));
      UNROLLED for (int v = 0; v < Vectors; ++v) values[v] = widened((Bits)load(row + v * kLanes));
      UNROLLED for (int r = 0; r < Rows; ++r) {
        const Vec each = widened(Bits{} + pairs[r * stride]);
        UNROLLED for (int v = 0; v < Vectors; ++v) held[r][v] += each * values[v];
      }
    }
#endif
  }
};

// Calls use(Sums<N>) for the largest N that fits in `rows`, of those that are multiples of Step.
template <int Step, bool Paired, int Vectors = kVectors, int Rows = kRows, typename Use>
ALWAYS_INLINE void with_sums(int64_t rows, Use use) {
  if (rows >= Rows) return use(Sums<Rows, Vectors, Paired>{});
  if constexpr (Rows > Step) with_sums<Step, Paired, Vectors, Rows - Step>(rows, use);
}

}  // namespace
