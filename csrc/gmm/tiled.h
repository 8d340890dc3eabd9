// The product of many rows: blocks are packed to fit the cache, and tiles are summed in registers.
//
// Weights are read once, from main memory. So while one block of b is multiplied, the tile kernel
// fetches the next, a few cache lines at a time.
#pragma once

#include "pack.h"

namespace shardwise {

// A tile's sums, one row of b and one element of a must fit in the 16 or 32 registers.
constexpr int kTileRows = 6;
#if defined(SHARDWISE_AVX512) || defined(__aarch64__)
constexpr int kTileVectors = 4;
#else
constexpr int kTileVectors = 2;
#endif
constexpr int64_t kTileColumns = kTileVectors * kLanes;

#ifndef DEPTH
#define DEPTH 256
#endif
#ifndef BWORDS
#define BWORDS 32768
#endif
#ifndef BROWS
#define BROWS 516
#endif
constexpr int64_t kBlockDepth = DEPTH;  // In words. A tile's rows of a stay in the first cache.
constexpr int64_t kBlockWords = BWORDS;  // A block of b, and the next, stay in the second.
constexpr int64_t kBlockRows = BROWS;
constexpr int64_t kBlockColumns = 1024;
constexpr int64_t kCacheLine = 64;
// Rows a power of two apart would compete for a few cache sets.
constexpr int64_t kStrideA = kBlockDepth + 16;
constexpr int64_t kStrideSums = kBlockColumns + 16;
constexpr int64_t kStepsPerFetch = 8;

// Walks over a block in memory order, asking the cache for it.
class Prefetcher {
 public:
  // Spreads the block over `calls` calls of step().
  Prefetcher(const Block& block, int64_t calls)
      : matrix_(block.matrix),
        lines_(block.length > 0 ? block.line_count : 0),
        bytes_(block.length * matrix_.element_size()),
        per_step_(ceil_div(lines_ * (bytes_ / kCacheLine + 1), std::max<int64_t>(calls, 1))) {}

  SHARDWISE_INLINE void step() {
    uintptr_t at = at_;
    for (int64_t i = 0; i < per_step_; ++i, at += kCacheLine) {
      if (at >= end_) {
        if (line_ == lines_) {
          per_step_ = 0;
          break;
        }
        at = reinterpret_cast<uintptr_t>(matrix_.line<char>(line_++));
        end_ = at + bytes_;
        at -= at % kCacheLine;
      }
      __builtin_prefetch(reinterpret_cast<const void*>(at), 0, 2);
    }
    at_ = at;
  }

 private:
  Matrix matrix_;
  int64_t lines_, bytes_, per_step_, line_ = 0;
  uintptr_t at_ = 0, end_ = 0;
};

// Where a tile's inputs are, and where its result goes. Only whole vectors are written.
struct Tile {
  const float *a, *b;
  int64_t depth;
  const float* earlier;  // Sums to add, kStrideSums apart, or null.
  char* out;
  int64_t out_stride, out_dtype;
};

template <class Words, int kRows, int kVectors>
__attribute__((noinline)) void multiply_tile(const Tile& tile, Prefetcher& prefetcher) {
  Vec sums[kRows][kVectors];
  SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
    SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) sums[i][j] = Vec{};
  }
  const float *a = tile.a, *b = tile.b;
  for (int64_t left = tile.depth; left > 0; left -= kStepsPerFetch) {
    prefetcher.step();
    for (const float* stop = a + std::min(left, kStepsPerFetch); a < stop; ++a, b += kTileColumns) {
      Vec row[kVectors];
      SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) row[j] = load(b + j * kLanes);
      SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
        const Vec element = Vec(Bits{} + read<uint32_t>(a + i * kStrideA));
        SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) {
          sums[i][j] = Words::multiply_add(element, row[j], sums[i][j]);
        }
      }
    }
  }
  if (const float* earlier = tile.earlier) {
    SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
      SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) {
        sums[i][j] += load(earlier + i * kStrideSums + j * kLanes);
      }
    }
  }
  char* const out = tile.out;
  const int64_t stride = tile.out_stride;
  with_dtype(tile.out_dtype, [&](auto type) __attribute__((always_inline)) {
    SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
      auto* line = reinterpret_cast<decltype(type)*>(out + i * stride);
      SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) store(line + j * kLanes, sums[i][j]);
    }
  });
}

// A product of at most kBlockRows by kBlockColumns, whose running sums stay in scratch memory.
template <class Words>
class TiledProduct {
 public:
  explicit TiledProduct(const Product& product)
      : p_(product), depth_(std::min(p_.k, kBlockDepth * Words::kPerWord)) {
    width_ = kBlockWords / std::max<int64_t>(words(depth_), 1) / kTileColumns * kTileColumns;
    const int64_t floats = kBlockWords + p_.m * (kStrideA + kStrideSums);
    b_ = static_cast<float*>(scratch(floats * sizeof(float)));
    a_ = {b_ + kBlockWords, kStrideA};
    sums_ = {a_.at(p_.m, 0), kStrideSums};
  }

  // `after` is the product that this thread will compute next, if any.
  void run(const Product* after) {
    if (p_.addend.data) FloatWords::pack({p_.addend, p_.m, p_.n}, sums_);
    int64_t k = 0;
    do {
      const int64_t depth = std::min(depth_, p_.k - k);
      Words::pack({p_.a.from(0, k), p_.m, depth}, a_, !p_.a.transposed);
      for (int64_t column = 0; column < p_.n; column += width_) {
        const Panels<kTileColumns> b = {b_, words(depth)};
        Words::pack(block_of_b(p_, k, column), b, p_.b.transposed);
        multiply_block(b, k, column, next_block(k, column, after));
      }
      k += depth;
    } while (k < p_.k);
  }

 private:
  static int64_t words(int64_t elements) { return ceil_div(elements, Words::kPerWord); }

  Block block_of_b(const Product& p, int64_t k, int64_t column) const {
    return {p.b.from(k, column), std::min(depth_, p.k - k), std::min(width_, p.n - column)};
  }

  Block next_block(int64_t k, int64_t column, const Product* after) const {
    if (column + width_ < p_.n) return block_of_b(p_, k, column + width_);
    if (k + depth_ < p_.k) return block_of_b(p_, k + depth_, 0);
    return after ? block_of_b(*after, 0, 0) : Block{p_.b, 0, 0};
  }

  void multiply_block(const Panels<kTileColumns>& b, int64_t k, int64_t first, const Block& next) {
    const int64_t width = std::min(width_, p_.n - first);
    const int64_t tiles = ceil_div(p_.m, kTileRows) * ceil_div(width, kTileColumns);
    Prefetcher prefetcher(next, tiles * ceil_div(b.rows, kStepsPerFetch));
    const bool has_earlier = k > 0 || p_.addend.data, is_last = k + depth_ >= p_.k;
    for (int64_t i = 0, rows; i < p_.m; i += rows) {
      // The last two tiles share what is left: a tile of one or two rows would wait on latency.
      rows = p_.m - i >= 2 * kTileRows ? kTileRows : even_piece(p_.m - i, kTileRows);
      for (int64_t j = 0; j < width; j += kTileColumns) {
        const int64_t columns = std::min(kTileColumns, width - j);
        float* sums = sums_.at(i, first + j);
        const Matrix out = p_.out.from(i, first + j);
        Tile tile = {a_.at(i, 0), b.at(0, j),      b.rows,   has_earlier ? sums : nullptr,
                     out.data,    out.line_stride, out.dtype};
        const bool is_direct = is_last && columns % kLanes == 0;
        if (!is_direct) {
          tile.out = reinterpret_cast<char*>(sums);
          tile.out_stride = kStrideSums * sizeof(float);
          tile.out_dtype = kFloat32;
        }
        with_constant<kTileRows>(rows, [&](auto row_count) {
          with_constant<kTileVectors>(ceil_div(columns, kLanes), [&](auto vector_count) {
            multiply_tile<Words, decltype(row_count)::value, vector_count>(tile, prefetcher);
          });
        });
        if (is_last && !is_direct) write_out(sums, kStrideSums, rows, columns, out);
      }
    }
  }

  const Product p_;
  int64_t depth_, width_;  // Of a block of b, in elements.
  float* b_;
  RowMajor a_, sums_;
};

template <class Words>
void multiply_tiled(const Product& p) {
  const int64_t rows = round_up(even_piece(p.m, kBlockRows), kTileRows);
  const auto part = [&](int64_t i, int64_t j) {
    return p.part(i, std::min(rows, p.m - i), j, std::min(kBlockColumns, p.n - j));
  };
  for (int64_t i = 0; i < p.m; i += rows) {
    for (int64_t j = 0; j < p.n; j += kBlockColumns) {
      const bool has_next = j + kBlockColumns < p.n;
      const Product next = part(i, has_next ? j + kBlockColumns : 0);
      TiledProduct<Words>(part(i, j)).run(has_next ? &next : nullptr);
    }
  }
}

}  // namespace shardwise
