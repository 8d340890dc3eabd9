// One step of AdamW on contiguous fp32 arrays, in one pass that also clips the gradient.
#include <cmath>

#include "fused/rows.h"

namespace shardwise {

// `step` counts from 1. The gradient is multiplied by `factor`, but is not written.
SHARDWISE_EXPORT Status shardwise_adamw(float* weights, const float* grads, float* firsts,
                                        float* seconds, int64_t count, int64_t step, double factor,
                                        double lr, double beta1, double beta2, double eps,
                                        double decay, int64_t threads) {
  const Vec clip = splat(factor), kept = splat(1 - lr * decay), floor = splat(eps);
  const Vec new1 = splat(1 - beta1), old2 = splat(beta2), new2 = splat(1 - beta2);
  const Vec rate = splat(-lr / (1 - std::pow(beta1, step)));
  const Vec unbias2 = splat(1 / std::sqrt(1 - std::pow(beta2, step)));
  return parallel_for(ceil_div(count, kElementsPerTask), threads, [=](int64_t task) {
    const int64_t start = task * kElementsPerTask, size = std::min(kElementsPerTask, count - start);
    // Every sum is an explicit fma, so that an element's bits do not depend on where it lies.
    for_each_vector(size, [=](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
      const int64_t i = start + j;
      const Vec grad = load(grads + i, left), before = load(firsts + i, left);
      const Vec first = fma(fma(grad, clip, -before), new1, before), clipped = grad * clip;
      const Vec second = fma(clipped * new2, clipped, load(seconds + i, left) * old2);
      const Vec direction = first / fma(sqrt(second), unbias2, floor);
      store(weights + i, fma(direction, rate, load(weights + i, left) * kept), left);
      store(firsts + i, first, left);
      store(seconds + i, second, left);
    });
  });
}

}  // namespace shardwise
