// The steps of an experts layer between its matmuls. See ops/experts/steps.py for their meaning.
// Every array is contiguous. The gate's forward pass is in fused.cpp.
#include "fused/activation.h"
#include "fused/rows.h"

namespace shardwise {

// `hidden` comes in as the gradient, and leaves as the weighted activation.
SHARDWISE_EXPORT Status shardwise_weighted_gate_backward(void* hidden, const void* preactivation,
                                                         const float* weights,
                                                         void* grad_preactivation,
                                                         float* grad_weights, int64_t dtype,
                                                         int64_t activation, int64_t rows,
                                                         int64_t width, int64_t threads) {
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
