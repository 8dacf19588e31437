// The type that tensors hold: fp32, or bf16 in a library that is compiled with WARMKILN_BF16.
//
// Arithmetic is in fp32 either way. Only a matrix product reads bf16 as it is, in words: a word
// has 32 bits, and is one fp32 value or a pair of bf16 values. Words are moved about as floats.
#pragma once

#include "vectors.h"

#if defined(__AVX512BF16__) && WARMKILN_LANES == 16
#define WARMKILN_HAS_BF16_INSTRUCTIONS
#endif

namespace {

struct __attribute__((may_alias)) Bf16 {
  uint16_t bits;
  operator float() const { return __builtin_bit_cast(float, uint32_t(bits) << 16); }
};

#ifdef WARMKILN_BF16
using Element = Bf16;
#else
using Element = float;
#endif
constexpr int kInWord = 4 / sizeof(Element);
constexpr bool kNarrow = kInWord == 2;

using Halves = uint16_t __attribute__((vector_size(2 * kLanes), aligned(2), may_alias));

// To the nearest, with ties to even, in the upper half. A NaN that came from bf16 stays one.
template <typename Integers>
ALWAYS_INLINE Integers rounded(Integers bits) { return bits + 0x7fff + (bits >> 16 & 1); }

ALWAYS_INLINE Vec load(const Bf16* from) {
  const Halves halves = *reinterpret_cast<const Halves*>(from);
  // GCC 12 would widen them in two pieces.
#if defined(__AVX512F__) && WARMKILN_LANES == 16
  return (Vec)((Bits)_mm512_cvtepu16_epi32((__m256i)halves) << 16);
#elif defined(__AVX2__) && WARMKILN_LANES == 8
  return (Vec)((Bits)_mm256_cvtepu16_epi32((__m128i)halves) << 16);
#else
  return (Vec)(__builtin_convertvector(halves, Bits) << 16);
#endif
}

ALWAYS_INLINE void store(Bf16* to, Vec value) {
#ifdef WARMKILN_HAS_BF16_INSTRUCTIONS
  *reinterpret_cast<Halves*>(to) = (Halves)_mm512_cvtneps_pbh(value);
#else
  *reinterpret_cast<Halves*>(to) = __builtin_convertvector(rounded((Bits)value) >> 16, Halves);
#endif
}

ALWAYS_INLINE void store_one(float* to, float value) { *to = value; }
ALWAYS_INLINE void store_one(Bf16* to, float value) {
  to->bits = rounded(__builtin_bit_cast(uint32_t, value)) >> 16;
}

// Each lane's word gets that lane of both.
ALWAYS_INLINE Vec paired(Vec first, Vec second) {
#ifdef WARMKILN_HAS_BF16_INSTRUCTIONS
  Bits places;  // of the halves, which the conversion leaves as all of `first`, then `second`
  UNROLLED for (int i = 0; i < kLanes; ++i) places[i] = i | (kLanes + i) << 16;
  return (Vec)_mm512_permutexvar_epi16((__m512i)places,
                                       (__m512i)_mm512_cvtne2ps_pbh(second, first));
#else
  return (Vec)(rounded((Bits)first) >> 16 | (rounded((Bits)second) & 0xffff0000));
#endif
}

ALWAYS_INLINE const float* words_of(const Element* at) {
  return reinterpret_cast<const float*>(at);
}
ALWAYS_INLINE Element* elements_of(float* words) { return reinterpret_cast<Element*>(words); }

}  // namespace
