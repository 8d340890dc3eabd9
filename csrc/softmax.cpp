// Scale, mask and softmax, and its gradient. ops/softmax/reference.py defines the results.
//
// A row is read from memory once and written once; the passes between run in the cache. While a
// row is being computed the next is prefetched and the last is written, so that arithmetic and
// memory overlap.

#include "softmax/backward.h"
#include "softmax/forward.h"

namespace shardwise::softmax {

// A mask is one of these, or else a DType. In step with ops/softmax/cpu.py.
enum MaskKind : int64_t { kNoMask = -1, kByteMask = -2 };

SHARDWISE_EXPORT Status shardwise_softmax_forward(const Problem* problem, const Strided* x,
                                                  const Strided* mask, int64_t mask_kind,
                                                  const float* sink, void* out, float* sink_weight,
                                                  int64_t threads) {
  return with_dtype(problem->dtype, [&](auto element) {
    using T = decltype(element);
    const auto run = [&](auto mask_element) {
      using Mask = decltype(mask_element);
      return for_rows(*problem, threads, [&](const Rows& rows) {
        forward<T, Mask>(rows, *x, *mask, sink, static_cast<T*>(out), sink_weight);
      });
    };
    if (mask_kind == kNoMask) return run(NoMask{});
    if (mask_kind == kByteMask) return run(uint8_t{});
    return with_dtype(mask_kind, run);
  });
}

SHARDWISE_EXPORT Status shardwise_softmax_backward(const Problem* problem, const Strided* grad,
                                                   const Strided* out, void* grad_x, float* row_dot,
                                                   int64_t threads) {
  if (has_long_rows(*problem, *grad, *out)) {
    return for_rows(*problem, threads, [&](const Rows& rows) {
      backward_long(rows, *grad, *out, static_cast<float*>(grad_x), row_dot);
    });
  }
  return with_dtype(problem->dtype, [&](auto element) {
    using T = decltype(element);
    return for_rows(*problem, threads, [&](const Rows& rows) {
      backward(rows, *grad, *out, static_cast<T*>(grad_x), row_dot);
    });
  });
}

}  // namespace shardwise::softmax
