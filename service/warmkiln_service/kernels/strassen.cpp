// A large linear layer in fp32, with 49 products where the plain way has 64. strassen.py holds the
// PyTorch reference. Only a library that is compiled with WARMKILN_STRASSEN has it.
//
// Tokens are added to each other on the way. So each is first scaled by a power of two to the same
// size, and one that is not finite is left out: no token can spoil another's result.

#ifdef WARMKILN_STRASSEN

#include <cmath>

#include "linear_in_parts.h"

namespace {

struct FloatOperands {
  using Sum = Vec;
  static constexpr int kValuesInWord = 1;
  static constexpr bool kUsesTiles = false, kAdds = true;

  const float* tokens;
  const char* weight;
  bool widens;  // the weight is in bf16
  int64_t channels;

  int64_t weight_bytes() const { return widens ? 2 : 4; }
  const char* weight_at(int64_t at) const { return weight + at * weight_bytes(); }
  const char* token_at(int64_t token, int64_t c) const {
    return reinterpret_cast<const char*>(tokens + token * channels + c);
  }

  // The extra is the inverse of the scale, or zero for a token that is left out.
  Measured measure(int64_t token) const {
    uint32_t top = 0;
    for (const float *at = tokens + token * channels, *end = at + channels; at < end; ++at)
      top = std::max(top, __builtin_bit_cast(uint32_t, *at) & 0x7fffffff);
    if (!top || top >> 23 == 255) return {top ? NAN : 0.f, 0};
    const uint32_t exponent = std::clamp(top >> 23, 1u, 253u);
    return {__builtin_bit_cast(float, exponent << 23), (254 - exponent) << 23};
  }

  static ALWAYS_INLINE Vec token_words(const char* row, int64_t c, int64_t, uint32_t inverse) {
    if (!inverse) return Vec{};
    return load(reinterpret_cast<const float*>(row) + c) * __builtin_bit_cast(float, inverse);
  }
  ALWAYS_INLINE Vec weight_words(const char* row, int64_t c, int64_t) const {
    return widens ? load(reinterpret_cast<const Bf16*>(row) + c)
                  : load(reinterpret_cast<const float*>(row) + c);
  }

  static Vec sign(int value) { return splat(value); }
  static ALWAYS_INLINE Vec plus(Vec sum, Vec words, Vec sign) { return sum + words * sign; }

  static ALWAYS_INLINE void add_products(Vec (&sums)[kVectors], const float* weight,
                                         const Vec (&lanes)[kVectors]) {
    UNROLLED for (int v = 0; v < kVectors; ++v) sums[v] += *weight * lanes[v];
  }
  static ALWAYS_INLINE Vec scaled(Vec sums, Vec scales, Bits, int64_t) { return sums * scales; }
};

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_strassen_linear(
    AtenTensorHandle tokens, AtenTensorHandle weight, AtenTensorHandle* bias,
    AtenTensorHandle* gate, AtenTensorHandle* residual, AtenTensorHandle* result) {
  static_assert(!kNarrow);
  return answer(result, [&] {
    const Dense in(tokens), biases(bias), added(residual);
    const int64_t channels = in.last();
    const auto run = [&](auto matrix) {
      const int64_t outputs = matrix.rows();
      require(matrix.last() == channels && channels % kLine == 0 && outputs % kLine == 0 &&
              biases.absent_or_holds(outputs) && added.absent_or_holds(in.rows() * outputs));
      const Broadcast gates(gate, in.rows(), outputs);
      Fresh<> out(in.sizes_ending_in(outputs));
      const FloatOperands operands{in.data, reinterpret_cast<const char*>(matrix.data),
                                   sizeof(*matrix.data) == 2, channels};
      LinearInParts<FloatOperands>{operands, biases.data, added.data, gates,
                                   out.data, in.rows(),   channels,   outputs}
          .run();
      return out.hand_over();
    };
    return holds<Bf16>(weight) ? run(DenseOf<Bf16>(weight)) : run(Dense(weight));
  });
}

#endif
