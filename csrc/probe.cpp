// The machine's limits, which the benchmarks set beside each result.
#include "runtime.h"
#include "simd.h"

namespace shardwise {
namespace {

constexpr int kChains = 12;  // Independent sums: enough to hide an instruction's latency.

template <class Step>
float repeat(int64_t steps, const Step& step) {
  Vec sums[kChains];
  SHARDWISE_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = splat(i);
  for (int64_t done = 0; done < steps; done += kChains * kLanes) {
    SHARDWISE_UNROLL for (int i = 0; i < kChains; ++i) sums[i] = step(sums[i]);
  }
  Vec total = {};
  SHARDWISE_UNROLL for (int i = 0; i < kChains; ++i) total += sums[i];
  return reduce_sum(total);
}

}  // namespace

// Each task does `count` multiply-adds in registers, with the instruction that gmm uses for dtype.
SHARDWISE_EXPORT Status shardwise_probe_multiply(float* results, int64_t tasks, int64_t count,
                                                 double factor, [[maybe_unused]] int64_t dtype,
                                                 int64_t threads) {
  const Vec x = splat(static_cast<float>(factor));
  return parallel_for(tasks, threads, [&](int64_t task) {
#ifdef SHARDWISE_AVX512_BF16
    if (dtype == kBFloat16) {
      const auto step = [=](Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x)); };
      results[task] = repeat(count / 2, step);
      return;
    }
#endif
    results[task] = repeat(count, [=](Vec sum) { return fma(sum, x, x); });
  });
}

// Each task reads its `count` floats, a multiple of 64.
SHARDWISE_EXPORT Status shardwise_probe_read(float* results, int64_t tasks, int64_t count,
                                             const float* data, int64_t threads) {
  return parallel_for(tasks, threads, [&](int64_t task) {
    Bits seen[4] = {};
    for (const float *at = data + task * count, *end = at + count; at < end; at += 4 * kLanes) {
      SHARDWISE_UNROLL for (int i = 0; i < 4; ++i) seen[i] |= read<Bits>(at + i * kLanes);
    }
    results[task] = reduce_sum(Vec(seen[0] | seen[1] | seen[2] | seen[3]));
  });
}

}  // namespace shardwise
