// Group norm on channels-last tensors, with the time embedding added before it and SiLU after, in
// two passes over memory. group_norm.py holds the PyTorch reference.

#include <cmath>

#include "tensors.h"

namespace {

class GroupNorm {
  static constexpr int64_t kChunk = 128, kRun = 8;  // pixels to a job, and to a sum in registers

 public:
  const Element *input, *gain, *offset, *shift;
  Element* output;
  int64_t batch, pixels, channels, groups;
  double epsilon;
  bool activated;

  void run() const {
    const int64_t chunks = ceil_div(pixels, kChunk);
    const Fresh<float> moments({batch * chunks, 2, channels}), factors({batch, 2, channels});
    const auto first_pixel = [&](int64_t job) {
      return (job / chunks * pixels + job % chunks * kChunk) * channels;
    };
    const auto count = [&](int64_t job) {
      return std::min(kChunk, pixels - job % chunks * kChunk);
    };
#pragma omp parallel
    {
#pragma omp for schedule(static)
      for (int64_t job = 0; job < batch * chunks; ++job)
        measure(input + first_pixel(job), count(job), moments.data + job * 2 * channels);
#pragma omp for schedule(static)
      for (int64_t job = 0; job < batch * groups; ++job) {
        const int64_t image = job / groups, size = channels / groups, first = job % groups * size;
        const auto shift_of = [&](int64_t c) -> double {
          return shift ? float(shift[image * channels + c]) : 0;
        };
        double sum = 0, squares = 0;
        for (int64_t chunk = image * chunks; chunk < (image + 1) * chunks; ++chunk)
          for (int64_t c = first; c < first + size; ++c) {
            const double pivot = input[first_pixel(chunk) + c] + shift_of(c);
            const float* own = moments.data + chunk * 2 * channels + c;
            sum += count(chunk) * pivot + own[0];
            squares += (count(chunk) * pivot + 2. * own[0]) * pivot + own[channels];
          }
        const double mean = sum / (pixels * size);
        const double variance = std::max(squares / (pixels * size) - mean * mean, 0.);
        float* own = factors.data + image * 2 * channels;
        for (int64_t c = first; c < first + size; ++c) {
          own[c] = gain[c] / std::sqrt(variance + epsilon);
          own[channels + c] = offset[c] + (shift_of(c) - mean) * own[c];
        }
      }
#pragma omp for schedule(static)
      for (int64_t job = 0; job < batch * chunks; ++job)
        apply(first_pixel(job), count(job), factors.data + job / chunks * 2 * channels);
    }
  }

 private:
  // Sums of differences from the chunk's first pixel, so that a large mean costs no precision.
  void measure(const Element* from, int64_t count, float* to) const {
    std::fill_n(to, 2 * channels, 0.f);
    for (int64_t first = 0; first < count; first += kRun)
      for (int64_t c = 0; c < channels; c += kLanes) {
        Vec sum{}, squares{};
        for (int64_t p = first; p < std::min(first + kRun, count); ++p) {
          const Vec difference = load(from + p * channels + c) - load(from + c);
          __builtin_prefetch(from + (p + kRun) * channels + c);
          sum += difference, squares += difference * difference;
        }
        store(to + c, load(to + c) + sum);
        store(to + channels + c, load(to + channels + c) + squares);
      }
  }

  void apply(int64_t start, int64_t count, const float* factors) const {
    const int64_t channels = this->channels;
    const Element* from = input + start;
    Element* to = output + start;
    for (int64_t p = 0; p < count; ++p, from += channels, to += channels)
      for (int64_t c = 0; c < channels; c += kLanes) {
        const Vec value = load(from + c) * load(factors + c) + load(factors + channels + c);
        store(to + c, activated ? silu(value) : value);
      }
  }
};

}  // namespace

extern "C" AOTITorchError aoti_torch_cpu_fused_group_norm(AtenTensorHandle pixels,
                                                          AtenTensorHandle gain,
                                                          AtenTensorHandle offset,
                                                          AtenTensorHandle* shift, int64_t groups,
                                                          double epsilon, int32_t activated,
                                                          AtenTensorHandle* result) {
  return answer(result, [&] {
    const Dense in(pixels), gains(gain), offsets(offset), shifts(shift);
    const int64_t batch = in.sizes[0], channels = in.last();
    require(in.rank > 1 && channels % kLine == 0 && groups > 0 && channels % groups == 0 &&
            gains.count == channels && offsets.count == channels &&
            shifts.absent_or_holds(batch * channels));
    Fresh<> out({in.sizes, in.sizes + in.rank});
    GroupNorm{in.data,  gains.data, offsets.data, shifts.data,   out.data, batch,
              in.count / batch / channels, channels, groups, epsilon, activated != 0}
        .run();
    return out.hand_over();
  });
}
