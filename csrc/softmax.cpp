// Scale, mask and softmax, and its gradient. ops/softmax/reference.py defines the results.
//
// A row is read from memory once and written once; the passes between run in the cache. While a
// row is being computed the next is prefetched, so that arithmetic and memory overlap.

#include <cmath>
#include <type_traits>

#include "softmax_rows.h"

namespace shardwise::softmax {
namespace {

// A mask is one of these, or else a DType. In step with ops/softmax/cpu.py.
enum MaskKind : int64_t { kNoMask = -1, kByteMask = -2 };
struct NoMask {};

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Fetches the visible part of a row into the cache, a little for each vector of another row.
template <class T>
struct Prefetcher {
  const T* from;
  int64_t last;

  Prefetcher(const Row& row, const Strided& tensor)
      : from(row.start<T>(tensor)), last(tensor.key == 1 ? row.size() - 1 : 0) {}

  SHARDWISE_INLINE void operator()(int64_t i) const { __builtin_prefetch(from + std::min(i, last), 0, 2); }
};

// Narrows the row past the keys that a mask hides at either end, as padding does.
const uint8_t* trim(Row& row, const uint8_t* mask) {
  const auto all_hidden = [](const uint8_t* bytes) {
    constexpr uint64_t kOnes = 0x0101010101010101;
    const uint64_t word = read<uint64_t>(bytes);
    return ((word - kOnes) & ~word & (kOnes << 7)) == 0;  // No byte is zero.
  };
  const auto block_hidden = [&](const uint8_t* at) { return all_hidden(at) && all_hidden(at + 8); };
  while (row.size() >= 16 && block_hidden(mask + row.size() - 16)) row.end -= 16;
  for (; row.size() >= 16 && block_hidden(mask); mask += 16) row.begin += 16;
  return mask;
}

// Writes whole vectors of scores, -inf where hidden or past the end. Returns the largest, NaN aside.
template <class T, class Mask>
float write_scores(const T* x, const Mask* mask, float scale, int64_t size, float* scores) {
  const Vec hidden = splat(-kInfinity);
  Vec top = hidden;
  for_vectors(0, size, [&](int64_t i, int64_t count) SHARDWISE_INLINE_LAMBDA {
    Vec score = load(x + i, count) * scale;
    if constexpr (std::is_same_v<Mask, uint8_t>) {
      score = load(mask + i, count) == 0 ? score : hidden;
    } else if constexpr (!std::is_same_v<Mask, NoMask>) {
      const Vec bias = load(mask + i, count);
      score = bias == hidden ? hidden : score + bias;
    }
    if (count < kLanes) score = lane_index() < static_cast<int32_t>(count) ? score : hidden;
    store(scores + i, score);
    top = max(score, top);
  });
  return reduce_max(top);
}

template <class T, class Mask>
Status forward(const Problem& problem, const Strided& x, const Strided& mask, const float* sink,
               T* out, float* sink_weight, int64_t threads) {
  const float scale = static_cast<float>(problem.scale);
  return for_rows(problem, threads, [&](Row row, const Row& next, const Buffers& buffers) {
    const Mask* mask_row = nullptr;
    if constexpr (!std::is_same_v<Mask, NoMask>) {
      mask_row = row.elements<Mask>(mask, buffers.first_spare);
    }
    if constexpr (std::is_same_v<Mask, uint8_t>) mask_row = trim(row, mask_row);
    const T* x_row = row.elements<T>(x, buffers.second_spare);
    float* work = buffers.work;

    const float sink_logit = sink ? sink[row.head] : -kInfinity;
    float top = std::max(write_scores(x_row, mask_row, scale, row.size(), work), sink_logit);
    if (top == -kInfinity) top = 0;

    const Prefetcher<T> prefetch(next, x);
    const float sink_term = sink ? std::exp(sink_logit - top) : 0;
    const float sum = sink_term + sum_vectors(round_up(row.size(), kLanes), [=](int64_t i, int64_t) SHARDWISE_INLINE_LAMBDA {
      prefetch(i);
      const Vec term = exp(load(work + i) - top);
      store(work + i, term);
      return term;
    });

    const float inverse = sum == 0 ? 0 : 1 / sum;
    if (sink) sink_weight[row.index] = sink_logit == -kInfinity ? 0 : sink_term * inverse;
    if (!std::isnan(sum)) {
      return write_row(out, problem.keys, row, [=](int64_t i, int64_t) SHARDWISE_INLINE_LAMBDA { return load(work + i) * inverse; });
    }
    // Hidden keys keep their zero, and only the scores tell which those are.
    write_scores(x_row, mask_row, scale, row.size(), work);
    write_row(out, problem.keys, row, [=](int64_t i, int64_t) {
      return load(work + i) == -kInfinity ? Vec{} : splat(kNaN);
    });
  });
}

template <class T>
Status backward(const Problem& problem, const Strided& grad, const Strided& out, T* grad_x,
                float* row_dot, int64_t threads) {
  const float scale = static_cast<float>(problem.scale);
  return for_rows(problem, threads, [&](const Row& row, const Row& next, const Buffers& buffers) {
    const T* grad_row = row.elements<T>(grad, buffers.first_spare);
    const T* out_row = row.elements<T>(out, buffers.second_spare);
    const float dot = sum_vectors(row.size(), [=](int64_t i, int64_t count) SHARDWISE_INLINE_LAMBDA {
      const Vec weight = load(out_row + i, count);
      return weight == 0 ? Vec{} : weight * load(grad_row + i, count);
    });
    row_dot[row.index] = dot;

    const Prefetcher<T> prefetch_grad(next, grad), prefetch_out(next, out);
    write_row(grad_x, problem.keys, row, [=](int64_t i, int64_t count) SHARDWISE_INLINE_LAMBDA {
      prefetch_grad(i);
      prefetch_out(i);
      const Vec weight = load(out_row + i, count);
      return weight == 0 ? Vec{} : (load(grad_row + i, count) - dot) * weight * scale;
    });
  });
}

}  // namespace

SHARDWISE_EXPORT Status shardwise_softmax_forward(const Problem* problem, const Strided* x,
                                                  const Strided* mask, int64_t mask_kind,
                                                  const float* sink, void* out, float* sink_weight,
                                                  int64_t threads) {
  return with_dtype(problem->dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto mask_element) {
      return forward<T, decltype(mask_element)>(*problem, *x, *mask, sink, static_cast<T*>(out),
                                                sink_weight, threads);
    };
    if (mask_kind == kNoMask) return run(NoMask{});
    if (mask_kind == kByteMask) return run(uint8_t{});
    return with_dtype(mask_kind, run);
  });
}

SHARDWISE_EXPORT Status shardwise_softmax_backward(const Problem* problem, const Strided* grad,
                                                   const Strided* out, void* grad_x, float* row_dot,
                                                   int64_t threads) {
  return with_dtype(problem->dtype, [&](auto element) {
    using T = decltype(element);
    return backward(*problem, *grad, *out, static_cast<T*>(grad_x), row_dot, threads);
  });
}

}  // namespace shardwise::softmax
