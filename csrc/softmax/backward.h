// The gradient of a run of rows: (grad - dot(grad, out)) * out * scale.
#pragma once

#include <cmath>
#include <type_traits>

#include "rows.h"

namespace shardwise::softmax {

// Below this bound, grad - dot cannot overflow either.
inline bool needs_no_guard(float dot) { return std::abs(dot) < 1e30f; }

// Writes one row of the gradient. Only kGuarded keeps an infinity or NaN from the zero weights;
// without it, a row that has one is left unwritten and false is returned.
template <bool kGuarded, class T>
bool backward_row(const T* grad, const T* out, const T* next_grad, const T* next_out, float scale,
                  int64_t size, const RowWriter<T>& writer, float& row_dot) {
  const auto guard = [](Vec weight, Vec value) {
    return kGuarded ? (weight == 0 ? Vec{} : value) : value;
  };
  const T* wanted = writer.wanted(next_grad);
  const float dot =
      sum_blocks(size, [=](int64_t begin, int64_t end, Vec* sums) SHARDWISE_INLINE_LAMBDA {
        for_vectors(begin, end, [=](int64_t i, int64_t count, int slot) SHARDWISE_INLINE_LAMBDA {
          prefetch(wanted, i, slot);
          const Vec weight = load(out + i, count);
          sums[slot] = fma(weight, guard(weight, load(grad + i, count)), sums[slot]);
        });
      });
  if (!kGuarded && !needs_no_guard(dot)) return false;
  row_dot = dot;
  writer.write([=](int64_t i, int64_t count, int slot) SHARDWISE_INLINE_LAMBDA {
    prefetch(next_grad, i, slot);
    prefetch(next_out, i, slot);
    const Vec weight = load(out + i, count);
    return guard(weight, (load(grad + i, count) - dot) * weight * scale);
  });
  return true;
}

// Rows of floats that outgrow the first cache wait on memory alone, which is fastest when all three
// streams run at once. So each is written while the next one's dot product is summed.
inline bool has_long_rows(const Problem& problem, const Strided& grad, const Strided& out) {
  return problem.dtype == kFloat32 && problem.keys >= 2048 && problem.streams() && grad.key == 1 &&
         out.key == 1;
}

struct UnwrittenGradient {
  RowWriter<float> writer;
  const float *grad = nullptr, *out = nullptr;
  float scale = 0, dot = 0;

  SHARDWISE_INLINE Vec operator()(int64_t i, int64_t count, int) const {
    return (load(grad + i, count) - dot) * load(out + i, count) * scale;
  }
};

inline float dot_while_writing(const float* grad, const float* out, const float* next_grad,
                               const float* next_out, int64_t size,
                               const UnwrittenGradient previous) {
  // Where rows follow each other, what is fetched a short way ahead is still in the first cache.
  if (next_grad == grad + size) next_grad = grad + 256;
  if (next_out == out + size) next_out = out + 256;
  const int64_t streamed = std::min(previous.writer.end_of_steps(), size / kStep * kStep);
  const auto add = [=](int64_t begin, int64_t end, Vec* sums) SHARDWISE_INLINE_LAMBDA {
    for_vectors(begin, end, [=](int64_t i, int64_t count, int slot) SHARDWISE_INLINE_LAMBDA {
      if (slot == 0 && i < streamed) previous.writer.stream_step(i, previous);
      prefetch(next_grad, i, slot);
      prefetch(next_out, i, slot);
      sums[slot] = fma(load(out + i, count), load(grad + i, count), sums[slot]);
    });
  };
  const float dot = sum_blocks(size, add);
  previous.writer.write(previous, streamed);
  return dot;
}

inline void backward_long(const Rows& rows, const Strided& grad, const Strided& out, float* grad_x,
                          float* row_dot) {
  const float scale = static_cast<float>(rows.problem.scale);
  UnwrittenGradient previous;
  rows.each([&](const Row& row, const Row& next) {
    const float *grad_row = row.start<float>(grad), *next_grad = next.start<float>(grad);
    const float *out_row = row.start<float>(out), *next_out = next.start<float>(out);
    const RowWriter<float> writer(rows.problem, row, grad_x);
    float& dot = row_dot[row.index];
    dot = dot_while_writing(grad_row, out_row, next_grad, next_out, row.size(), previous);
    previous = {writer, grad_row, out_row, scale, dot};
    if (needs_no_guard(dot)) return;
    previous = {};
    backward_row<true>(grad_row, out_row, next_grad, next_out, scale, row.size(), writer, dot);
  });
  previous.writer.write(previous);
}

template <class T>
void backward(const Rows& rows, const Strided& grad, const Strided& out, T* grad_x,
              float* row_dot) {
  const float scale = static_cast<float>(rows.problem.scale);
  float *const spare_grad = rows.buffer(0), *const spare_out = rows.buffer(1);
  rows.each([&](const Row& row, const Row& next) {
    const T* grad_row = row.elements<T>(grad, spare_grad);
    const T* out_row = row.elements<T>(out, spare_out);
    const auto attempt = [&](auto guarded) {
      return backward_row<decltype(guarded)::value>(
          grad_row, out_row, next.start<T>(grad), next.start<T>(out), scale, row.size(),
          RowWriter<T>(rows.problem, row, grad_x), row_dot[row.index]);
    };
    if (!attempt(std::false_type{})) attempt(std::true_type{});
  });
}

}  // namespace shardwise::softmax
