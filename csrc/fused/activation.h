// The activations of gates, with their derivatives.
#pragma once

#include "../simd.h"

namespace shardwise {

// In step with the order of ACTIVATIONS in ops/experts/activations.py.
enum Activation : int64_t { kSilu, kGelu, kGeluTanh, kRelu };

struct Activated {
  Vec value, slope;
};

// x * sigmoid(u), where `du` is the derivative of u by x.
SHARDWISE_INLINE Activated times_sigmoid(Vec x, Vec u, Vec du) {
  const Vec small = exp(-abs(u)), larger = 1.0f / (1.0f + small), smaller = small * larger;
  const Vec sigmoid = u < 0.0f ? smaller : larger;
  return {x * sigmoid, fma(x * (smaller * larger), du, sigmoid)};
}

SHARDWISE_INLINE Activated gelu(Vec x) {
  // The normal distribution's tail, within 7.5e-8: Abramowitz and Stegun, formula 26.2.17.
  const Vec density = exp(-0.5f * x * x) * 0.3989422804f;
  const Vec t = 1.0f / fma(abs(x), splat(0.2316419f), splat(1.0f));
  Vec series = splat(1.330274429f);
  for (float term : {-1.821255978f, 1.781477937f, -0.356563782f, 0.319381530f}) {
    series = fma(series, t, splat(term));
  }
  const Vec tail = density * series * t, below = x < 0.0f ? tail : 1.0f - tail;
  return {x * below, fma(x, density, below)};
}

SHARDWISE_INLINE Activated activate(Vec x, int64_t activation) {
  if (activation == kSilu) return times_sigmoid(x, x, splat(1.0f));
  if (activation == kGelu) return gelu(x);
  if (activation == kGeluTanh) {
    // (1 + tanh(v)) / 2 is sigmoid(2 v).
    constexpr float kLinear = 1.5957691216f, kCubic = kLinear * 0.044715f;
    return times_sigmoid(x, x * (kLinear + kCubic * x * x), kLinear + 3 * kCubic * x * x);
  }
  return {max(Vec{}, x), x <= 0.0f ? Vec{} : splat(1.0f)};
}

}  // namespace shardwise
