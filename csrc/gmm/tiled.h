// The product of many rows: blocks are packed to fit the cache, and multiplied tile by tile.
#pragma once

#include "decode.h"
#include "tile.h"

namespace shardwise {

// A block of b, and the next, stay in the second cache.
constexpr int64_t kBlockWords = 64 * kMostDepth;
static_assert(kBlockWords >= kMostDepth * kTileColumns);
constexpr int64_t kMostRows = 86 * kTileRows;

// A product of at most kMostRows by kMostColumns, whose running sums stay in scratch memory.
template <class Words>
class TiledProduct {
 public:
  TiledProduct(const Product& product, int64_t most_depth) : p_(product) {
    depth_ = round_up(even_piece(p_.k, most_depth * Words::kPerWord), kLanes * Words::kPerWord);
    width_ = kBlockWords / std::max<int64_t>(words(depth_), 1) / kTileColumns * kTileColumns;
    const int64_t floats = kBlockWords + p_.m * (kStrideA + kStrideSums);
    b_ = static_cast<float*>(scratch(floats * sizeof(float)));
    a_ = {b_ + kBlockWords, kStrideA};
    sums_ = {a_.at(p_.m, 0), kStrideSums};
  }

  void run(const Product* after) {
    const auto body = [&](int64_t k, int64_t j, const Block& next) { multiply_block(k, j, next); };
    Blocking{depth_, width_}.walk<Words>(p_, after, a_, sums_, body);
  }

 private:
  static int64_t words(int64_t elements) { return ceil_div(elements, Words::kPerWord); }

  // Whether the first strip packs its whole tiles of b itself.
  bool strips_pack() const { return !p_.b.transposed && !p_.b.quantized; }

  void multiply_block(int64_t k, int64_t first, const Block& next) {
    const int64_t depth = words(std::min(depth_, p_.k - k)), width = std::min(width_, p_.n - first);
    const int64_t whole = width / kTileColumns * kTileColumns;
    for (int64_t j = strips_pack() ? whole : 0; j < width; j += kTileColumns) {
      const RowMajor tile = {b_ + j * depth, kTileColumns};
      pack_b<Words>(Blocking{depth_, kTileColumns}.of_b(p_, k, first + j), tile);
    }
    const int64_t tiles = ceil_div(p_.m, kTileRows) * ceil_div(width, kTileColumns);
    Prefetcher prefetcher(next, tiles * ceil_div(depth, kStepsPerFetch));
    for (int64_t row = 0, rows; row < p_.m; row += rows) {
      rows = strip_rows(p_.m - row);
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
    if (row == 0 && strips_pack() && columns >= kTileColumns) {
      const Block block = Blocking{depth_, columns}.of_b(p_, k, column);
      Words::template with_reader<false>(block, [&](auto reader) {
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

template <class Words, int64_t kDepth>
void multiply_tiled(const Product& p) {
  for_parts(p, kMostRows, kTileRows, [](const Product& part, const Product* after) {
    TiledProduct<Words>(part, kDepth).run(after);
  });
}

}  // namespace shardwise
