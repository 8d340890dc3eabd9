// The product of many rows in bf16, on Intel's matrix registers.
//
// A register holds 16 rows of 16 words. Registers 0 to 3 sum a tile of 32 by 32, 4 and 5 hold a's
// rows, and 6 and 7 hold b's columns. PairWords packs both operands as the instruction reads them.
#pragma once

#include "blocks.h"
#include "decode.h"

namespace shardwise::amx {

constexpr int64_t kSide = 16, kTile = 2 * kSide;
// With fewer rows, reading the weights takes longer than the vector kernels' arithmetic. With fewer
// columns or terms, a tile is mostly padding.
constexpr int64_t kLeastRows = 9, kLeastColumns = kSide + 1, kLeastTerms = 2 * kSide;

// A block of b, the next, and the rows of a fit in half of the second cache.
constexpr int64_t kMostDepth = 256, kWidth = 256, kMostRows = 8 * kTile;
constexpr int64_t kStrideA = kMostDepth + 16, kStrideB = kWidth + 16;

inline bool suits(const Product& p) {
  return p.m >= kLeastRows && p.n >= kLeastColumns && p.k >= kLeastTerms;
}

// GCC's intrinsics do not say which memory they read, so it would delay or drop the writes to it.
SHARDWISE_INLINE void publish(const void* data) { asm volatile("" : : "r"(data) : "memory"); }

// The registers can be used while this lives. Other libraries on the thread shape them otherwise.
class Registers {
 public:
  Registers() {
    struct alignas(64) {
      uint8_t palette = 1, first_row = 0, reserved[14] = {};
      uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
      uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
    } shapes;
    publish(&shapes);
    _tile_loadconfig(&shapes);
    publish(&shapes);
  }
  Registers(const Registers&) = delete;
  ~Registers() { _tile_release(); }
};

// result = a b + earlier, for one tile. `depth` is in words, and a multiple of kSide.
SHARDWISE_INLINE void multiply_tile(const float* a, const float* b, int64_t depth,
                                    const float* earlier, RowMajor result, Prefetcher& prefetcher) {
  publish(a);
  if (earlier) {
    _tile_loadd(0, earlier, 4 * kStrideSums);
    _tile_loadd(1, earlier + kSide, 4 * kStrideSums);
    _tile_loadd(2, earlier + kSide * kStrideSums, 4 * kStrideSums);
    _tile_loadd(3, earlier + kSide * kStrideSums + kSide, 4 * kStrideSums);
  } else {
    _tile_zero(0);
    _tile_zero(1);
    _tile_zero(2);
    _tile_zero(3);
  }
  for (int64_t k = 0; k < depth; k += kSide) {
    _tile_loadd(4, a + k, 4 * kStrideA);
    _tile_loadd(6, b + k * kStrideB, 4 * kStrideB);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, b + k * kStrideB + kSide, 4 * kStrideB);
    _tile_dpbf16ps(1, 4, 7);
    _tile_loadd(5, a + kSide * kStrideA + k, 4 * kStrideA);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
    prefetcher.step();
  }
  _tile_stored(0, result.at(0, 0), 4 * result.stride);
  _tile_stored(1, result.at(0, kSide), 4 * result.stride);
  _tile_stored(2, result.at(kSide, 0), 4 * result.stride);
  _tile_stored(3, result.at(kSide, kSide), 4 * result.stride);
}

// Tiles are always whole. Stale memory past the last row or column reaches only sums that are
// dropped, but past the last term both operands must be zero.
inline void multiply_part(const Product& p, const Product* after) {
  const int64_t height = round_up(p.m, kTile);
  const int64_t floats = kTile * kTile + kMostDepth * kStrideB + height * (kStrideA + kStrideSums);
  const RowMajor finished = {static_cast<float*>(scratch(floats * sizeof(float))), kTile};
  const RowMajor b = {finished.at(kTile, 0), kStrideB}, a = {b.at(kMostDepth, 0), kStrideA};
  const RowMajor sums = {a.at(height, 0), kStrideSums};
  const Blocking blocking = {round_up(even_piece(p.k, 2 * kMostDepth), 2 * kSide), kWidth};

  blocking.walk<PairWords>(p, after, a, sums, [&](int64_t k, int64_t first, const Block& next) {
    const int64_t words = ceil_div(std::min(blocking.depth, p.k - k), 2);
    const int64_t depth = round_up(words, kSide), width = std::min(kWidth, p.n - first);
    pack_b<PairWords>(blocking.of_b(p, k, first), b);
    std::fill(b.at(words, 0), b.at(depth, 0), 0.0f);

    const bool is_last = k + blocking.depth >= p.k;
    Prefetcher prefetcher(next, height / kTile * ceil_div(width, kTile) * (depth / kSide));
    for (int64_t i = 0; i < p.m; i += kTile) {
      for (int64_t j = 0; j < width; j += kTile) {
        const RowMajor running = {sums.at(i, first + j), kStrideSums};
        const float* earlier = k > 0 || p.addend.data ? running.data : nullptr;
        if (!is_last) {
          multiply_tile(a.at(i, 0), b.at(0, j), depth, earlier, running, prefetcher);
          continue;
        }
        const int64_t rows = std::min(kTile, p.m - i), columns = std::min(kTile, width - j);
        const Block out = {p.out.from(i, first + j), rows, columns};
        for (int64_t row = 0; row < rows; ++row) out.prefetch_line(row);
        multiply_tile(a.at(i, 0), b.at(0, j), depth, earlier, finished, prefetcher);
        write_out(finished.data, kTile, rows, columns, out.matrix);
      }
    }
  });
}

inline void multiply(const Product& p) {
  const Registers registers;
  for_parts(p, kMostRows, kTile, multiply_part);
}

}  // namespace shardwise::amx
