// The steps of an experts layer between its matmuls. See ops/experts/steps.py for their meaning.
// Every array is contiguous.
#include <algorithm>

#include "runtime.h"
#include "simd.h"

namespace shardwise {
namespace {

constexpr int64_t kElementsPerTask = 1 << 15;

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

// Calls body(T{}, row) for every row, where T is the element type.
template <class Body>
Status for_each_row(int64_t rows, int64_t width, int64_t dtype, int64_t threads, const Body& body) {
  const int64_t per_task = ceil_div(kElementsPerTask, width);
  return with_dtype(dtype, [&](auto type) {
    return parallel_for(ceil_div(rows, per_task), threads, [&](int64_t task) {
      const int64_t stop = std::min(rows, (task + 1) * per_task);
      for (int64_t row = task * per_task; row < stop; ++row) body(type, row);
    });
  });
}

}  // namespace

SHARDWISE_EXPORT Status shardwise_gate(const void* preactivation, void* hidden, int64_t dtype,
                                       int64_t activation, int64_t rows, int64_t width,
                                       int64_t threads) {
  return for_each_row(rows, width, dtype, threads, [=](auto type, int64_t row) {
    using T = decltype(type);
    const T *gate = static_cast<const T*>(preactivation) + 2 * row * width, *up = gate + width;
    T* out = static_cast<T*>(hidden) + row * width;
    for (int64_t j = 0, left = width; left > 0; j += kLanes, left -= kLanes) {
      store(out + j, activate(load(gate + j, left), activation).value * load(up + j, left), left);
    }
  });
}

// `hidden` comes in as the gradient, and leaves as the weighted activation.
SHARDWISE_EXPORT Status shardwise_gate_backward(void* hidden, const void* preactivation,
                                                const float* weights, void* grad_preactivation,
                                                float* grad_weights, int64_t dtype,
                                                int64_t activation, int64_t rows, int64_t width,
                                                int64_t threads) {
  return for_each_row(rows, width, dtype, threads, [=](auto type, int64_t row) {
    using T = decltype(type);
    const T *gates = static_cast<const T*>(preactivation) + 2 * row * width, *ups = gates + width;
    T* grad_gates = static_cast<T*>(grad_preactivation) + 2 * row * width;
    T *grad_ups = grad_gates + width, *in_out = static_cast<T*>(hidden) + row * width;
    const float weight = weights[row];
    Vec dot = {};
    for (int64_t j = 0, left = width; left > 0; j += kLanes, left -= kLanes) {
      const Activated gate = activate(load(gates + j, left), activation);
      const Vec up = load(ups + j, left), grad = load(in_out + j, left);
      dot = fma(gate.value * up, grad, dot);
      store(in_out + j, gate.value * up * weight, left);
      store(grad_gates + j, grad * weight * up * gate.slope, left);
      store(grad_ups + j, grad * weight * gate.value, left);
    }
    grad_weights[row] = reduce_sum(dot);
  });
}

SHARDWISE_EXPORT Status shardwise_combine(const void* values, const int64_t* rows,
                                          const float* weights, void* combined, int64_t dtype,
                                          int64_t tokens, int64_t choices, int64_t width,
                                          int64_t threads) {
  return for_each_row(tokens, choices * width, dtype, threads, [=](auto type, int64_t token) {
    using T = decltype(type);
    T* out = static_cast<T*>(combined) + token * width;
    for (int64_t j = 0, left = width; left > 0; j += kLanes, left -= kLanes) {
      Vec sum = {};
      for (int64_t slot = token * choices; slot < (token + 1) * choices; ++slot) {
        if (rows[slot] < 0) continue;
        const Vec value = load(static_cast<const T*>(values) + rows[slot] * width + j, left);
        sum = fma(value, splat(weights ? weights[slot] : 1.0f), sum);
      }
      store(out + j, sum, left);
    }
  });
}

}  // namespace shardwise
