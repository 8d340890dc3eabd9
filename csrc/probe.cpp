// What the machine can do: its limits, which the benchmarks set beside each result, and AMX.
#include <vector>

#include "runtime.h"
#include "simd.h"
#ifdef SHARDWISE_AMX
#include "gmm/amx.h"
#endif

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
#if defined(SHARDWISE_AMX)
    if (dtype == kBFloat16) {
      const amx::Registers registers;
      for (int64_t done = 0; done < count; done += amx::kTile * amx::kTile * 2 * amx::kSide) {
        _tile_dpbf16ps(0, 4, 6);
        _tile_dpbf16ps(1, 4, 7);
        _tile_dpbf16ps(2, 5, 6);
        _tile_dpbf16ps(3, 5, 7);
      }
      return;
    }
#elif defined(SHARDWISE_AVX512_BF16)
    if (dtype == kBFloat16) {
      const auto step = [=](Vec sum) { return _mm512_dpbf16_ps(sum, __m512bh(x), __m512bh(x)); };
      results[task] = repeat(count / 2, step);
      return;
    }
#endif
    results[task] = repeat(count, [=](Vec sum) { return fma(sum, x, x); });
  });
}

#ifdef SHARDWISE_AMX
// Whether a product of small integers, which crosses the edges of tiles and blocks, is exact.
SHARDWISE_EXPORT int shardwise_amx_is_right() try {
  constexpr int64_t m = 35, k = 601, n = 37;
  const auto value = [](int64_t i) { return static_cast<int>(i * i % 1009 % 17) - 8; };
  std::vector<bf16> operands(m * k + k * n);
  for (size_t i = 0; i < operands.size(); ++i) store(&operands[i], splat(value(i)), 1);
  std::vector<float> out(m * n);
  const auto rows_of = [&](int64_t first, int64_t length) {
    return Matrix{reinterpret_cast<char*>(&operands[first]), kBFloat16, 0, 2 * length, 0, {}};
  };
  amx::multiply({rows_of(0, k), rows_of(m * k, n), {}, RowMajor{out.data(), n}.matrix(), m, n, k});
  for (int64_t i = 0; i < m * n; ++i) {
    int sum = 0;
    for (int64_t j = 0; j < k; ++j) sum += value(i / n * k + j) * value(m * k + j * n + i % n);
    if (out[i] != sum) return false;
  }
  return true;
} catch (const std::bad_alloc&) {
  return false;
}
#endif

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
