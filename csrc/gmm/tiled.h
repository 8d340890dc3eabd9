// The product of many rows: blocks are packed to fit the cache, and multiplied tile by tile.
//
// Weights are read once, from main memory. So while one block of b is multiplied, the tile kernel
// fetches the next, a few cache lines at a time.
#pragma once

#include "tile.h"

namespace shardwise {

constexpr int64_t kBlockWords = 32768;  // A block of b, and the next, stay in the second cache.
constexpr int64_t kMostRows = 86 * kTileRows;

// A product of at most kMostRows by kMostColumns, whose running sums stay in scratch memory.
template <class Words>
class TiledProduct {
 public:
  explicit TiledProduct(const Product& product) : p_(product) {
    depth_ = round_up(even_piece(p_.k, most_depth() * Words::kPerWord), kLanes * Words::kPerWord);
    width_ = kBlockWords / std::max<int64_t>(words(depth_), 1) / kTileColumns * kTileColumns;
    const int64_t floats = kBlockWords + p_.m * (kStrideA + kStrideSums);
    b_ = static_cast<float*>(scratch(floats * sizeof(float)));
    a_ = {b_ + kBlockWords, kStrideA};
    sums_ = {a_.at(p_.m, 0), kStrideSums};
  }

  // `after` is the product that this thread will compute next, if any.
  void run(const Product* after) {
    if (p_.addend.data) pack<FloatWords>({p_.addend, p_.m, p_.n}, sums_);
    int64_t k = 0;
    do {
      pack<Words>({p_.a.from(0, k), p_.m, std::min(depth_, p_.k - k)}, a_);
      for (int64_t column = 0; column < p_.n; column += width_) {
        multiply_block(k, column, next_block(k, column, after));
      }
      k += depth_;
    } while (k < p_.k);
  }

 private:
  static int64_t words(int64_t elements) { return ceil_div(elements, Words::kPerWord); }

  // Deep blocks reload the running sums least often. But weights whose lines run along n are read
  // faster in wide blocks, which matters more the fewer rows use them.
  int64_t most_depth() const {
    if (p_.a.transposed || p_.b.transposed) return kMostDepth;
    return p_.m > 8 * kTileRows ? kMostDepth / 2 : kMostDepth / 4;
  }

  Block block_of_b(const Product& p, int64_t k, int64_t column, int64_t width) const {
    return {p.b.from(k, column), std::min(depth_, p.k - k), std::min(width, p.n - column)};
  }

  Block next_block(int64_t k, int64_t column, const Product* after) const {
    if (column + width_ < p_.n) return block_of_b(p_, k, column + width_, width_);
    if (k + depth_ < p_.k) return block_of_b(p_, k + depth_, 0, width_);
    return after ? block_of_b(*after, 0, 0, width_) : Block{p_.b, 0, 0};
  }

  void multiply_block(int64_t k, int64_t first, const Block& next) {
    const int64_t depth = words(std::min(depth_, p_.k - k)), width = std::min(width_, p_.n - first);
    const int64_t whole = width / kTileColumns * kTileColumns;
    // The first strip packs its whole tiles of b itself, unless they must be transposed.
    for (int64_t j = p_.b.transposed ? 0 : whole; j < width; j += kTileColumns) {
      const RowMajor tile = {b_ + j * depth, kTileColumns};
      pack<Words, false>(block_of_b(p_, k, first + j, kTileColumns), tile);
    }
    const int64_t tiles = ceil_div(p_.m, kTileRows) * ceil_div(width, kTileColumns);
    Prefetcher prefetcher(next, tiles * ceil_div(depth, kStepsPerFetch));
    for (int64_t row = 0, rows; row < p_.m; row += rows) {
      // The last two strips share what is left: a tile of one or two rows would wait on latency.
      rows = p_.m - row >= 2 * kTileRows ? kTileRows : even_piece(p_.m - row, kTileRows);
      with_constant<kTileRows>(rows, [&](auto count) {
        if (whole > 0) multiply<count>(k, row, first, whole, b_, prefetcher);
        if (whole == width) return;
        multiply<count>(k, row, first + whole, width - whole, b_ + whole * depth, prefetcher);
      });
    }
  }

  // Either whole tiles, or the one narrow tile at the edge.
  template <int kRows>
  void multiply(int64_t k, int64_t row, int64_t column, int64_t columns, float* b,
                Prefetcher& prefetcher) {
    const bool is_last = k + depth_ >= p_.k, is_direct = is_last && columns % kLanes == 0;
    float* const sums = sums_.at(row, column);
    const Strip strip = {a_.at(row, 0),
                         b,
                         words(std::min(depth_, p_.k - k)),
                         ceil_div(columns, kTileColumns),
                         k > 0 || p_.addend.data ? sums : nullptr,
                         (is_direct ? p_.out : sums_.matrix()).from(row, column)};
    if (row == 0 && !p_.b.transposed && columns >= kTileColumns) {
      Words::template with_reader<false>(block_of_b(p_, k, column, columns), [&](auto reader) {
        multiply_strip<Words, kRows, kTileVectors>(strip, reader, prefetcher);
      });
    } else {
      with_constant<kTileVectors>(ceil_div(columns, kLanes), [&](auto vectors) {
        multiply_strip<Words, kRows, vectors>(strip, AlreadyPacked{}, prefetcher);
      });
    }
    if (is_last && !is_direct) {
      write_out(sums, kStrideSums, kRows, columns, p_.out.from(row, column));
    }
  }

  const Product p_;
  int64_t depth_, width_;  // Of a block of b, in elements.
  float* b_;
  RowMajor a_, sums_;
};

template <class Words>
void multiply_tiled(const Product& p) {
  const int64_t rows = round_up(even_piece(p.m, kMostRows), kTileRows);
  const auto part = [&](int64_t i, int64_t j) {
    return p.part(i, std::min(rows, p.m - i), j, std::min(kMostColumns, p.n - j));
  };
  for (int64_t i = 0; i < p.m; i += rows) {
    for (int64_t j = 0; j < p.n; j += kMostColumns) {
      const bool has_next = j + kMostColumns < p.n;
      const Product next = part(i, has_next ? j + kMostColumns : 0);
      TiledProduct<Words>(part(i, j)).run(has_next ? &next : nullptr);
    }
  }
}

}  // namespace shardwise
