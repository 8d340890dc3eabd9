// Norms, rotary embeddings, gates and the loss's passes. ops/fused/reference.py defines the
// results.
//
// Strides are in elements, and follow their operand. Results are contiguous.
#include <cmath>
#include <vector>

#include "fused/activation.h"
#include "fused/rows.h"

namespace shardwise {
namespace {

// The sum of term(position, elements left). With short blocks, its error does not grow with width.
template <class Term>
SHARDWISE_INLINE float sum_of(int64_t width, const Term& term) {
  constexpr int64_t kBlock = 32 * kLanes;
  double total = 0;
  for (int64_t first = 0; first < width; first += kBlock) {
    Vec sum = {};
    for_each_vector(std::min(kBlock, width - first),
                    [&](int64_t j, int64_t left)
                        SHARDWISE_INLINE_LAMBDA { sum += term(first + j, left); });
    total += reduce_sum(sum);
  }
  return static_cast<float>(total);
}

// From a head's outputs to logits. A cap of 0 is none.
struct Finish {
  float scale, cap;

  SHARDWISE_INLINE Vec operator()(Vec output) const { return capped(output * scale); }
  SHARDWISE_INLINE Vec capped(Vec x) const { return cap == 0 ? x : cap * tanh(x * (1 / cap)); }
};

}  // namespace

SHARDWISE_EXPORT Status shardwise_norm(const void* x, int64_t stride, const void* weight, void* out,
                                       float* inverses, double eps, double offset, int64_t dtype,
                                       int64_t rows, int64_t width, int64_t threads) {
  return for_each_row(rows, width, dtype, threads, [=](auto type, int64_t row) {
    const auto *from = at(type, x, row * stride), *weights = at(type, weight, 0);
    auto* to = at(type, out, row * width);
    const float squares = sum_of(width, [=](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
      return load(from + j, left) * load(from + j, left);
    });
    const float inverse = inverses[row] = 1 / std::sqrt(squares / width + eps), shift = offset;
    for_each_vector(width, [=](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
      store(to + j, load(from + j, left) * inverse * (load(weights + j, left) + shift), left);
    });
  });
}

// `grad_weight` may be null. Its sum is cut by the shape alone, so any threads give the same bits.
SHARDWISE_EXPORT Status shardwise_norm_backward(const void* grad, int64_t grad_stride,
                                                const void* x, int64_t stride, const void* weight,
                                                const float* inverses, void* grad_x,
                                                void* grad_weight, double offset, int64_t dtype,
                                                int64_t rows, int64_t width, int64_t threads) try {
  constexpr int64_t kMostTasks = 128;
  const int64_t per_task = std::max(ceil_div(kElementsPerTask, width), ceil_div(rows, kMostTasks));
  const int64_t tasks = ceil_div(rows, per_task), padded = round_up(width, 16) + 16;
  std::vector<float> partials(grad_weight ? tasks * padded : 0);
  return with_dtype(dtype, [&](auto type) {
    const auto* weights = at(type, weight, 0);
    const float shift = offset;
    const auto of_row = [=](int64_t row, float* sums) {
      const auto *grads = at(type, grad, row * grad_stride), *from = at(type, x, row * stride);
      auto* to = at(type, grad_x, row * width);
      const float inverse = inverses[row];
      const auto unit = [=](int64_t j, int64_t left)
                            SHARDWISE_INLINE_LAMBDA { return load(from + j, left) * inverse; };
      const auto scaled = [=](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
        return load(grads + j, left) * (load(weights + j, left) + shift);
      };
      const float dot = sum_of(width, [=](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
        return scaled(j, left) * unit(j, left);
      });
      const float mean = dot / width;
      for_each_vector(width, [=](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
        if (sums) store(sums + j, fma(load(grads + j, left), unit(j, left), load(sums + j)));
        store(to + j, (scaled(j, left) - unit(j, left) * mean) * inverse, left);
      });
    };
    const Status status = parallel_for(tasks, threads, [&](int64_t task) {
      for (int64_t row = task * per_task; row < std::min(rows, (task + 1) * per_task); ++row) {
        of_row(row, grad_weight ? &partials[task * padded] : nullptr);
      }
    });
    for (int64_t j = 0; grad_weight && j < width; j += kLanes) {
      Vec sum = {};
      for (int64_t task = 0; task < tasks; ++task) sum += load(&partials[task * padded + j]);
      store(at(type, grad_weight, j), sum, width - j);
    }
    return status;
  });
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

// A tensor of [batch, tokens, ...]. In step with _Tokens in ops/fused/cpu.py.
struct Tokens {
  const void* data;
  int64_t batch_stride, token_stride;
};

SHARDWISE_EXPORT Status shardwise_rotate(const Tokens* x, int64_t head_stride, const Tokens* cos,
                                         const Tokens* sin, void* out, int64_t transposed,
                                         int64_t dtype, int64_t batch, int64_t tokens,
                                         int64_t heads, int64_t size, int64_t rotated,
                                         int64_t threads) {
  return for_each_row(batch * tokens, heads * size, dtype, threads, [=](auto type, int64_t row) {
    const auto of_token = [&](const Tokens* t) {
      return at(type, t->data, row / tokens * t->batch_stride + row % tokens * t->token_stride);
    };
    const int64_t half = rotated / 2;
    const auto *from = of_token(x), *cosines = of_token(cos), *sines = of_token(sin);
    const auto *sines_1 = sines + (transposed ? half : 0),
               *sines_2 = sines + (transposed ? 0 : half);
    const float sign = transposed ? -1 : 1;
    auto* to = at(type, out, row * heads * size);
    for (int64_t head = 0; head < heads; ++head, from += head_stride, to += size) {
      for_each_vector(half, [=](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
        const Vec first = load(from + j, left), second = load(from + half + j, left);
        const Vec sin_1 = sign * load(sines_1 + j, left), sin_2 = sign * load(sines_2 + j, left);
        store(to + j, first * load(cosines + j, left) - second * sin_1, left);
        store(to + half + j, second * load(cosines + half + j, left) + first * sin_2, left);
      });
      std::copy(from + rotated, from + size, to + rotated);
    }
  });
}

SHARDWISE_EXPORT Status shardwise_gated(const void* gates, int64_t gates_stride, const void* ups,
                                        int64_t ups_stride, void* out, int64_t dtype,
                                        int64_t activation, int64_t rows, int64_t width,
                                        int64_t threads) {
  return for_each_row(rows, width, dtype, threads, [=](auto type, int64_t row) {
    const auto *gate = at(type, gates, row * gates_stride), *up = at(type, ups, row * ups_stride);
    auto* to = at(type, out, row * width);
    for_each_vector(width, [=](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
      store(to + j, activate(load(gate + j, left), activation).value * load(up + j, left), left);
    });
  });
}

SHARDWISE_EXPORT Status shardwise_gated_backward(const void* grad, int64_t grad_stride,
                                                 const void* gates, int64_t gates_stride,
                                                 const void* ups, int64_t ups_stride,
                                                 void* grad_gates, void* grad_ups, int64_t dtype,
                                                 int64_t activation, int64_t rows, int64_t width,
                                                 int64_t threads) {
  return for_each_row(rows, width, dtype, threads, [=](auto type, int64_t row) {
    const auto *gate = at(type, gates, row * gates_stride), *up = at(type, ups, row * ups_stride);
    const auto* grads = at(type, grad, row * grad_stride);
    auto *to_gate = at(type, grad_gates, row * width), *to_up = at(type, grad_ups, row * width);
    for_each_vector(width, [=](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
      const Activated activated = activate(load(gate + j, left), activation);
      const Vec incoming = load(grads + j, left);
      store(to_gate + j, incoming * load(up + j, left) * activated.slope, left);
      store(to_up + j, incoming * activated.value, left);
    });
  });
}

SHARDWISE_EXPORT Status shardwise_logit_sums(const void* outputs, int64_t stride,
                                             const int64_t* targets, float* sums, double scale,
                                             double cap, int64_t dtype, int64_t rows, int64_t width,
                                             int64_t threads) {
  const Finish finish = {static_cast<float>(scale), static_cast<float>(cap)};
  return for_each_row(rows, width, dtype, threads, [=](auto type, int64_t row) {
    const auto* from = at(type, outputs, row * stride);
    // Never -inf, which would make NaN of a row that is all -inf.
    Vec tops = splat(std::numeric_limits<float>::lowest());
    for_each_vector(width, [&](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
      tops = max(load(from + j, left, to_float(*from)) * finish.scale, tops);
    });
    const Vec top = finish.capped(splat(reduce_max(tops)));
    const float mass = sum_of(width, [=](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
      const Vec term = exp(finish(load(from + j, left)) - top);
      return left >= kLanes ? term : lane_index() < static_cast<int32_t>(left) ? term : Vec{};
    });
    const int64_t target = targets[row];
    sums[row] = top[0] + std::log(mass);
    sums[rows + row] = 0 <= target && target < width ? finish(load(from + target, 1))[0] : 0;
  });
}

SHARDWISE_EXPORT Status shardwise_logit_gradient(void* outputs, int64_t stride,
                                                 const int64_t* targets, const float* lse,
                                                 double scale, double cap, int64_t dtype,
                                                 int64_t rows, int64_t width, int64_t threads) {
  const Finish finish = {static_cast<float>(scale), static_cast<float>(cap)};
  return for_each_row(rows, width, dtype, threads, [=](auto type, int64_t row) {
    auto* in_out = at(type, outputs, row * stride);
    const auto gradient = [=, whole = lse[row]](Vec output, float wanted) SHARDWISE_INLINE_LAMBDA {
      const Vec logit = finish(output), grad = exp(logit - whole) - wanted;
      if (finish.cap == 0) return grad;
      const Vec share = logit * (1 / finish.cap);
      return grad * fma(-share, share, splat(1));
    };
    const int64_t target = targets[row], is_here = 0 <= target && target < width;
    auto* chosen = is_here ? in_out + target : in_out;
    const Vec of_target = gradient(load(chosen, is_here), 1);
    for_each_vector(width, [=](int64_t j, int64_t left) SHARDWISE_INLINE_LAMBDA {
      store(in_out + j, gradient(load(in_out + j, left), 0), left);
    });
    store(chosen, of_target, is_here);
  });
}

}  // namespace shardwise
