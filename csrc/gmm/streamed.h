// The product of a few rows, as in decoding. Its time is that of reading b, so b is not packed:
// it is read once, in memory order, a few lines side by side.
#pragma once

#include "pack.h"

namespace shardwise {

#ifndef FEW
#define FEW 4
#endif
constexpr int kFewRows = FEW;
constexpr int kStreams = 4;

template <class T>
struct Streams {
  const T* lines[kStreams];
  const T* next[kStreams];
  int64_t count;

  // Past the last of `total` lines, the last is repeated.
  Streams(const Matrix& b, int64_t first, int64_t total)
      : count(std::min<int64_t>(kStreams, total - first)) {
    for (int s = 0; s < kStreams; ++s) {
      lines[s] = b.line<T>(std::min(first + s, total - 1));
      next[s] = b.line<T>(std::min(first + kStreams + s, total - 1));
    }
  }

  // Calls body(position, vectors) along lines of this length.
  template <class Body>
  SHARDWISE_INLINE void sweep(int64_t length, const Body& body) const {
    Vec vectors[kStreams];
    int64_t at = 0;
    for (; at + kLanes <= length; at += kLanes) {
      SHARDWISE_UNROLL for (int s = 0; s < kStreams; ++s) {
        __builtin_prefetch(next[s] + at, 0, 2);
        vectors[s] = load(lines[s] + at);
      }
      body(at, vectors);
    }
    if (at == length) return;
    SHARDWISE_UNROLL for (int s = 0; s < kStreams; ++s) {
      vectors[s] = load(lines[s] + at, length - at);
    }
    body(at, vectors);
  }
};

// b's lines run along k: each sum is a dot product.
template <class T, int kRows>
void add_dot_products(const Product& p, const RowMajor a, const RowMajor sums) {
  for (int64_t column = 0; column < p.n; column += kStreams) {
    const Streams<T> b(p.b, column, p.n);
    Vec dots[kRows][kStreams] = {};
    b.sweep(p.k, [&](int64_t k, const Vec(&vectors)[kStreams]) __attribute__((always_inline)) {
      SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
        const Vec row = load(a.at(i, k));
        SHARDWISE_UNROLL for (int s = 0; s < kStreams; ++s) {
          dots[i][s] = fma(row, vectors[s], dots[i][s]);
        }
      }
    });
    SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
      SHARDWISE_UNROLL for (int s = 0; s < kStreams; ++s) {
        if (s < b.count) *sums.at(i, column + s) += reduce_sum(dots[i][s]);
      }
    }
  }
}

// b's lines run along n: each is scaled and added to each row of sums.
template <class T, int kRows>
void add_scaled_lines(const Product& p, const RowMajor a, const RowMajor sums) {
  for (int64_t k = 0; k < p.k; k += kStreams) {
    const Streams<T> b(p.b, k, p.k);
    Vec scales[kRows][kStreams];
    for (int i = 0; i < kRows; ++i) {
      for (int s = 0; s < kStreams; ++s) scales[i][s] = splat(*a.at(i, k + s));
    }
    b.sweep(p.n, [&](int64_t j, const Vec(&vectors)[kStreams]) __attribute__((always_inline)) {
      SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
        Vec sum = scales[i][0] * vectors[0];
        SHARDWISE_UNROLL for (int s = 1; s < kStreams; ++s) {
          if (s < b.count) sum = fma(scales[i][s], vectors[s], sum);
        }
        store(sums.at(i, j), load(sums.at(i, j)) + sum);
      }
    });
  }
}

inline void multiply_streamed(const Product& p) {
  const int64_t a_stride = round_up(p.k, kLanes), sums_stride = round_up(p.n, kLanes);
  const RowMajor a = {static_cast<float*>(scratch(p.m * (a_stride + sums_stride) * sizeof(float))),
                      a_stride};
  const RowMajor sums = {a.at(p.m, 0), sums_stride};
  FloatWords::pack({p.a, p.m, p.k}, a);
  if (p.addend.data) {
    FloatWords::pack({p.addend, p.m, p.n}, sums);
  } else {
    std::fill_n(sums.data, p.m * sums_stride, 0.0f);
  }
  with_dtype(p.b.dtype, [&](auto type) {
    using T = decltype(type);
    with_constant<kFewRows>(p.m, [&](auto rows) {
      (p.b.transposed ? add_dot_products<T, rows> : add_scaled_lines<T, rows>)(p, a, sums);
    });
  });
  write_out(sums.data, sums.stride, p.m, p.n, p.out);
}

}  // namespace shardwise
