// Products of operands that are in the cache already, on the matmul's tiles.
#pragma once

#include "../gmm/tile.h"

namespace shardwise::attention {

// What becomes of a finished vector of sums, given where it belongs and its column in the tile.

struct Assign {
  SHARDWISE_INLINE void operator()(float* to, Vec sum, int) const { store(to, sum); }
};

struct Add {
  SHARDWISE_INLINE void operator()(float* to, Vec sum, int) const { store(to, load(to) + sum); }
};

struct AddToScaled {
  const float* factors;

  SHARDWISE_INLINE void operator()(float* to, Vec sum, int column) const {
    store(to, fma(load(to), load(factors + column), sum));
  }
};

// Elements of `a` are broadcast one by one, so it can be read either way round.
enum Order { kPlain, kTransposed };

template <Order kOrder, int kRows, int kVectors, class Finish>
__attribute__((noinline)) void multiply_strips(RowMajor a, int64_t strips, const RowMajor b,
                                               int64_t depth, RowMajor out, const Finish finish,
                                               Prefetcher& prefetcher) {
  constexpr int kUnrolled = 4;
  for (; strips > 0; --strips) {
    prefetcher.step();
    Tile<kRows, kVectors> tile;
    tile.each([](Vec& sum, int, int) SHARDWISE_INLINE_LAMBDA { sum = Vec{}; });
    const float *column = a.data, *line = b.data;
    const auto step = [&]() SHARDWISE_INLINE_LAMBDA {
      Vec row[kVectors];
      SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) row[j] = load(line + j * kLanes);
      tile.template add_product<FloatWords>(column, kOrder == kPlain ? a.stride : 1, row);
      column += kOrder == kPlain ? 1 : a.stride;
      line += b.stride;
    };
    int64_t left = depth;
    for (; left >= kUnrolled; left -= kUnrolled) {
      SHARDWISE_UNROLL for (int i = 0; i < kUnrolled; ++i) step();
    }
    for (; left > 0; --left) step();
    tile.each([&](Vec& sum, int i, int j)
                  SHARDWISE_INLINE_LAMBDA { finish(out.at(i, j), sum, j); });
    a = kOrder == kPlain ? a.from(kRows) : a.from(0, kRows);
    out = out.from(kRows);
  }
}

// a[rows, depth] b[depth, kVectors vectors]. The prefetcher takes a step for each tile.
template <Order kOrder, int kVectors, class Finish = Assign>
void multiply(RowMajor a, int64_t rows, RowMajor b, int64_t depth, RowMajor out,
              Prefetcher& prefetcher, Finish finish = {}) {
  for (int64_t i = 0; i < rows;) {
    const int64_t left = rows - i, some = strip_rows(left);
    const int64_t strips = left % some == 0 ? left / some : std::max<int64_t>(left / some - 1, 1);
    with_constant<kTileRows>(some, [&](auto count) {
      multiply_strips<kOrder, count, kVectors>(kOrder == kPlain ? a.from(i) : a.from(0, i), strips,
                                               b, depth, out.from(i), finish, prefetcher);
    });
    i += strips * some;
  }
}

}  // namespace shardwise::attention
