// The exponential of a score that has had its row's largest taken away.
#pragma once

#include <cstddef>

#include "../simd.h"

namespace shardwise::softmax {

// Minimax fits of (2^f - 1) / f on [-1/2, 1/2], highest power first. They give 2^f to a relative
// 1e-7 and 3e-6, which is far below the rounding of a 16-bit result.
constexpr float kFineFit[] = {1.32647273e-3f, 9.67151299e-3f, 5.55073358e-2f, 0.240222424f,
                              0.693147004f};
constexpr float kCoarseFit[] = {9.58285294e-3f, 5.59064262e-2f, 0.240240991f, 0.693124175f};

// e^x as 2^n 2^f, for x <= 0 or NaN. It is exactly 1 at 0 and exactly 0 below -87.7. This bounds
// the forward pass, so it does without the general exp's range.
struct Exponential {
  Vec power, f;

  Exponential() = default;
  SHARDWISE_INLINE explicit Exponential(Vec x) {
    // x log2(e) = n + f. Adding kRounder leaves n + 127 in the low bits: the exponent field of 2^n,
    // or of zero once n is -127.
    constexpr float kLog2E = 1.44269504f, kRounder = 0x1.8p23f + 127;
    x = max(splat(-88.0f), x);
    const Vec shifted = fma(x, splat(kLog2E), splat(kRounder));
    power = Vec(Bits(shifted) << 23);
    f = fma(x, splat(kLog2E), kRounder - shifted);
  }

  template <size_t kTerms>
  SHARDWISE_INLINE Vec value(const float (&fit)[kTerms]) const {
    Vec series = splat(fit[0]);
    for (size_t term = 1; term < kTerms; ++term) series = fma(series, f, splat(fit[term]));
    return fma(series, f, splat(1)) * power;
  }
};

SHARDWISE_INLINE Vec weight(Vec below_top) { return Exponential(below_top).value(kFineFit); }

}  // namespace shardwise::softmax
