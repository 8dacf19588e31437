// A linear layer on rounded tokens and int8 weights, with its scales, bias, gate and residual.
// product.py holds the PyTorch reference.

#include "../linear_in_parts.h"
#include "integers.h"
#include "rounded.h"

namespace {

struct Int8Operands {
  using Sum = Bits;  // it may wrap around on the way, and is right in the end
  static constexpr int kValuesInWord = kCodesInWord;
  static constexpr bool kUsesTiles = kInt8OnTiles;
  static constexpr bool kAdds = kInPairs;  // int16 has room for Strassen's sums, so they are exact
  static constexpr int64_t kMostChannels = 1 << 16;  // no result can overflow

  const int8_t *rounded, *weight;
  const float* scales;
  int64_t channels;

  static int64_t weight_bytes() { return 1; }
  const char* weight_at(int64_t at) const { return reinterpret_cast<const char*>(weight + at); }
  const char* token_at(int64_t token, int64_t c) const {
    return reinterpret_cast<const char*>(rounded + token * (channels + kScaleBytes) + c);
  }

  // The extra is what the weights' bias adds to each of the token's sums.
  Measured measure(int64_t token) const {
    const int8_t* codes = reinterpret_cast<const int8_t*>(token_at(token, 0));
    Measured found{};
    std::memcpy(&found.scale, codes + channels, sizeof(found.scale));
    for (int64_t c = 0; c < channels && kWeightBias; ++c) found.extra += kWeightBias * codes[c];
    return found;
  }

  static ALWAYS_INLINE Vec token_words(const char* row, int64_t c, int64_t left, uint32_t = 0) {
    return (Vec)as_words(reinterpret_cast<const int8_t*>(row) + c, left);
  }
  static ALWAYS_INLINE Vec weight_words(const char* row, int64_t c, int64_t left) {
    return (Vec)((Bits)token_words(row, c, left) ^ kWeightBias * 0x01010101);
  }

  static Vec sign(int value) { return (Vec)(Shorts{} + int16_t(value)); }
  static ALWAYS_INLINE Vec plus(Vec sum, Vec words, Vec sign) {
    return (Vec)((Shorts)sum + (Shorts)words * (Shorts)sign);
  }

  static ALWAYS_INLINE void add_products(Bits (&sums)[kVectors], const float* weights,
                                         const Bits (&tokens)[kVectors]) {
    add_row_of_products(sums, Bits{} + *reinterpret_cast<const Word*>(weights), tokens);
  }
  ALWAYS_INLINE Vec scaled(Bits sums, Vec token_scales, Bits extras, int64_t output) const {
    return __builtin_convertvector((Ints)(sums - extras), Vec) * (token_scales * scales[output]);
  }
};

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_int8_linear(
    AtenTensorHandle rounded, AtenTensorHandle weight, AtenTensorHandle scales,
    AtenTensorHandle* bias, AtenTensorHandle* gate, AtenTensorHandle* residual, int32_t in_bf16,
    AtenTensorHandle* result) {
  return answer(result, [&] {
    const DenseOf<int8_t> in(rounded), codes(weight);
    const DenseOf<float> steps(scales);
    const Dense biases(bias), added(residual);
    const int64_t tokens = in.rows(), channels = codes.last(), outputs = codes.rows();
    require(bool(in_bf16) == kNarrow && in.last() == channels + kScaleBytes &&
            channels <= Int8Operands::kMostChannels && outputs % kLine == 0 &&
            steps.count == outputs && biases.absent_or_holds(outputs) &&
            added.absent_or_holds(tokens * outputs));
    const Broadcast gates(gate, tokens, outputs);
    Fresh<> out(in.sizes_ending_in(outputs));
    const Int8Operands operands{in.data, codes.data, steps.data, channels};
    LinearInParts<Int8Operands>{operands, biases.data, added.data, gates,
                                out.data, tokens,      channels,   outputs}
        .run();
    return out.hand_over();
  });
}
