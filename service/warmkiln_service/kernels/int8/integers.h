// Exact products of int8 in int32. A word holds four values as they are for VNNI, in a library that
// is compiled with WARMKILN_VNNI, and for AMX. Otherwise it holds two, widened to int16: the one
// older instruction for bytes, vpmaddubsw, saturates.
//
// Without the compiler's flag for an instruction, plain C++ stands in for it.
#pragma once

#include <cstring>

#include "../tiles.h"

namespace {

#ifdef WARMKILN_VNNI
constexpr bool kOnVnni = !kInt8OnTiles;
#else
constexpr bool kOnVnni = false;
#endif
constexpr bool kInPairs = !kOnVnni && !kInt8OnTiles;
constexpr int kCodesInWord = kInPairs ? 2 : 4, kCodesInVector = kCodesInWord * kLanes;

using Word = uint32_t __attribute__((may_alias));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));
using Codes = int8_t __attribute__((vector_size(kCodesInVector), aligned(1), may_alias));

template <typename Held = Codes>
ALWAYS_INLINE Bits as_words(const int8_t* from) {
  const Held codes = *reinterpret_cast<const Codes*>(from);
  if constexpr (!kInPairs) return (Bits)codes;
  // GCC 12 would widen them in two pieces.
#if defined(__AVX512BW__) && WARMKILN_LANES == 16
  else return (Bits)_mm512_cvtepi8_epi16((__m256i)codes);
#elif defined(__AVX2__) && WARMKILN_LANES == 8
  else return (Bits)_mm256_cvtepi8_epi16((__m128i)codes);
#else
  else return (Bits) __builtin_convertvector(codes, Shorts);
#endif
}

// With zeros after them, if fewer than a vector's are `left`.
ALWAYS_INLINE Bits as_words(const int8_t* from, int64_t left) {
  if (__builtin_expect(left >= kCodesInVector, 1)) return as_words(from);
  int8_t padded[kCodesInVector] = {};
  std::memcpy(padded, from, std::max<int64_t>(left, 0));
  return as_words(padded);
}

// VNNI takes one side unsigned. So 128 is added to each weight, which adds 128 times a token's own
// sum to each of its results.
constexpr uint32_t kWeightBias = kOnVnni ? 128 : 0;

// In assembly, because GCC regroups the additions of an unrolled loop, and spills the sums.
ALWAYS_INLINE void add_products(Bits& sums, Bits weights, Bits tokens) {
#if defined(WARMKILN_VNNI) && defined(__AVX512VNNI__) && WARMKILN_LANES == 16
  asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(tokens));
#elif defined(WARMKILN_VNNI) && defined(__AVXVNNI__) && WARMKILN_LANES == 8
  asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sums) : "x"(weights), "x"(tokens));
#elif defined(WARMKILN_VNNI)
  UNROLLED for (int shift = 0; shift < 32; shift += 8)
    sums += (weights >> shift & 255) * (Bits)((Ints)(tokens << (24 - shift)) >> 24);
#elif defined(__AVX512BW__) && WARMKILN_LANES == 16
  Bits products;
  asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
      : "+v"(sums), "=&v"(products)
      : "v"(weights), "v"(tokens));
#else
  UNROLLED for (int shift = 0; shift < 32; shift += 16)
    sums += (Bits)(((Ints)(weights << shift) >> 16) * ((Ints)(tokens << shift) >> 16));
#endif
}

// One word of weights against a row of tokens.
ALWAYS_INLINE void add_row_of_products(Bits (&sums)[kVectors], Bits weights,
                                       const Bits (&tokens)[kVectors]) {
#if defined(__AVX2__) && WARMKILN_LANES == 8 && !defined(WARMKILN_VNNI)
  Bits products;  // in this order, Zen's multipliers are less often taken by an addition
  asm("vpmaddwd %4, %3, %2\n\tvpmaddwd %5, %3, %3\n\tvpaddd %2, %0, %0\n\tvpaddd %3, %1, %1"
      : "+x"(sums[0]), "+x"(sums[1]), "=&x"(products), "+&x"(weights)
      : "x"(tokens[0]), "x"(tokens[1]));
#else
  UNROLLED for (int v = 0; v < kVectors; ++v) add_products(sums[v], weights, tokens[v]);
#endif
}

}  // namespace
