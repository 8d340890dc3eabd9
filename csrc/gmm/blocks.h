// How a product of many rows is cut into blocks that fit the cache.
//
// Weights are read once, from main memory. So while one block of b is multiplied, the next is
// fetched, a few cache lines at a time.
#pragma once

#include "pack.h"

namespace shardwise {

constexpr int64_t kMostColumns = 1024;
// Rows a power of two apart would compete for a few cache sets.
constexpr int64_t kStrideSums = kMostColumns + 16;

// Calls body(part, after) for parts whose running sums fit in scratch memory. `after` is the part
// that comes next in the same rows, or null.
template <class Body>
void for_parts(const Product& p, int64_t most_rows, int64_t tile_rows, const Body& body) {
  const int64_t rows = round_up(even_piece(p.m, most_rows), tile_rows);
  const auto part = [&](int64_t i, int64_t j) {
    return p.part(i, std::min(rows, p.m - i), j, std::min(kMostColumns, p.n - j));
  };
  for (int64_t i = 0; i < p.m; i += rows) {
    for (int64_t j = 0; j < p.n; j += kMostColumns) {
      const bool has_next = j + kMostColumns < p.n;
      const Product next = part(i, has_next ? j + kMostColumns : 0);
      body(part(i, j), has_next ? &next : nullptr);
    }
  }
}

struct Blocking {
  int64_t depth, width;  // Of a block of b, in elements.

  Block of_b(const Product& p, int64_t k, int64_t column) const {
    return {p.b.from(k, column), std::min(depth, p.k - k), std::min(width, p.n - column)};
  }

  // Starts `sums` from the addend. Then calls body(k, column, next block) for each block of b, with
  // the matching columns of a packed into `a`.
  template <class Words, class Body>
  void walk(const Product& p, const Product* after, RowMajor a, RowMajor sums,
            const Body& body) const {
    const auto next = [&](int64_t k, int64_t column) {
      if (column + width < p.n) return of_b(p, k, column + width);
      if (k + depth < p.k) return of_b(p, k + depth, 0);
      return after ? of_b(*after, 0, 0) : Block{p.b, 0, 0};
    };
    if (p.addend.data) pack<FloatWords>({p.addend, p.m, p.n}, sums);
    int64_t k = 0;
    do {
      pack<Words>({p.a.from(0, k), p.m, std::min(depth, p.k - k)}, a);
      for (int64_t column = 0; column < p.n; column += width) body(k, column, next(k, column));
      k += depth;
    } while (k < p.k);
  }
};

// Walks over a block in memory order, asking the cache for it.
class Prefetcher {
 public:
  // Spreads the block over `calls` calls of step().
  Prefetcher(const Block& block, int64_t calls)
      : matrix_(block.matrix),
        lines_(block.length > 0 ? block.line_count : 0),
        bytes_(matrix_.bytes(block.length)),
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

}  // namespace shardwise
