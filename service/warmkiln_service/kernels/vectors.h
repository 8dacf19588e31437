// Vector arithmetic for every kernel, written with the compiler's own types so that one source
// serves every instruction set.
#pragma once

#include <algorithm>
#include <cstdint>
#ifdef __AVX2__
#include <immintrin.h>
#endif

#ifndef WARMKILN_LANES
#if defined(__AVX512F__)
#define WARMKILN_LANES 16
#elif defined(__AVX2__)
#define WARMKILN_LANES 8
#else
#define WARMKILN_LANES 4
#endif
#endif

#define ALWAYS_INLINE __attribute__((always_inline)) inline
#define UNROLLED _Pragma("GCC unroll 16")

namespace {

constexpr int kLanes = WARMKILN_LANES;
// Sums that fill the registers. On AVX-512, 6 rows of 4 vectors are a fifth faster than 12 of 2.
constexpr int kRows = 6, kVectors = kLanes == 16 ? 4 : 2, kWide = kVectors * kLanes;
constexpr int kLine = 16;  // floats in a cache line
constexpr float kLog2E = 1.44269504f;

using Vec = float __attribute__((vector_size(4 * kLanes)));
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using UnalignedVec = float __attribute__((vector_size(4 * kLanes), aligned(4), may_alias));

ALWAYS_INLINE Vec load(const float* from) { return *reinterpret_cast<const UnalignedVec*>(from); }
ALWAYS_INLINE void store(float* to, Vec value) { *reinterpret_cast<UnalignedVec*>(to) = value; }
ALWAYS_INLINE void fetch(const void* soon) { __builtin_prefetch(soon, 0, 2); }  // never faults
ALWAYS_INLINE Vec splat(float value) { return value - Vec{}; }
ALWAYS_INLINE Vec larger(Vec a, Vec b) { return a > b ? a : b; }  // keeps a NaN in b
ALWAYS_INLINE Vec smaller(Vec a, Vec b) { return a < b ? a : b; }
inline int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
inline int64_t round_up(int64_t a, int64_t unit) { return ceil_div(a, unit) * unit; }

// The size of the equal parts, each a multiple of `unit`, that keep a part near `most`.
inline int64_t even_part(int64_t total, int64_t most, int64_t unit) {
  return round_up(ceil_div(total, ceil_div(total, most)), unit);
}

inline float sum_of_lanes(Vec value) {
  float sum = 0;
  UNROLLED for (int i = 0; i < kLanes; ++i) sum += value[i];
  return sum;
}

// 2^x for x up to 100, to 2e-7. It stops at 2^-100, well short of the slow denormal numbers.
ALWAYS_INLINE Vec power_of_two(Vec x) {
  constexpr float kChebyshevFit[] = {
      0.00133908634f, 0.00967603192f, 0.0555035711f, 0.240221075f, 0.693147188f, 1.00000008f};
  const auto near_zero = [&](Vec fraction) __attribute__((always_inline)) {
    Vec power = splat(kChebyshevFit[0]);
    UNROLLED for (int i = 1; i < 6; ++i) power = power * fraction + kChebyshevFit[i];
    return power;
  };
#if defined(__AVX512DQ__) && WARMKILN_LANES == 16
  x = _mm512_max_ps(splat(-100), x);
  const Vec fraction = _mm512_reduce_ps(x, _MM_FROUND_TO_NEAREST_INT);
  return _mm512_scalef_ps(near_zero(fraction), x - fraction);
#else
  x = larger(splat(-100), x);
  constexpr float kRounder = 3 << 22;  // adding it leaves the nearest integer in the low bits
  const Vec whole = x + kRounder;
  return (Vec)((Bits)near_zero(x - (whole - kRounder)) + ((Bits)whole << 23));
#endif
}

ALWAYS_INLINE Vec silu(Vec x) { return x / (1.f + power_of_two(smaller(splat(100), x * -kLog2E))); }

ALWAYS_INLINE Vec gelu_by_tanh(Vec x) {
  const Vec twice = 1.59576912f * (x + .044715f * x * x * x);
  return x / (1.f + power_of_two(smaller(splat(100), twice * -kLog2E)));
}

// With Abramowitz and Stegun's formula 7.1.26 for the error function, good to 2e-7.
ALWAYS_INLINE Vec gelu(Vec x) {
  constexpr float kTerms[] = {1.061405429f, -1.453152027f, 1.421413741f, -.284496736f, .254829592f};
  const Vec size = larger(-x, x), t = 1.f / (1.f + (.3275911f * .70710678f) * size);
  Vec tail{};
  UNROLLED for (float term : kTerms) tail = (tail + .5f * term) * t;
  return larger(Vec{}, x) - size * tail * power_of_two(x * x * (-.5f * kLog2E));
}

// Swaps ever larger blocks across the diagonal.
template <int Step = 1>
ALWAYS_INLINE void transpose(Vec (&rows)[kLanes]) {
  Bits low, high;
  UNROLLED for (int i = 0; i < kLanes; ++i) {
    low[i] = i & Step ? kLanes + i - Step : i;
    high[i] = i & Step ? kLanes + i : i + Step;
  }
  UNROLLED for (int i = 0; i < kLanes; ++i)
    if (!(i & Step)) {
      const Vec a = rows[i], b = rows[i + Step];
      rows[i] = __builtin_shuffle(a, b, low);
      rows[i + Step] = __builtin_shuffle(a, b, high);
    }
  if constexpr (2 * Step < kLanes) transpose<2 * Step>(rows);
}

}  // namespace
