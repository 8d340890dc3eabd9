// The innermost kernel: one tile of the output, summed in registers.
#pragma once

#include "blocks.h"

namespace shardwise {

// A tile's sums, one row of b and one element of a must fit in the 16 or 32 registers.
constexpr int kTileRows = 6;
constexpr int kTileVectors = kRegisters / 8;
constexpr int64_t kTileColumns = kTileVectors * kLanes;

// In words. A tile's rows of a stay in the first cache. CPUs with AVX-512 have larger caches.
constexpr int64_t kMostDepth = kLanes == 16 ? 1024 : 640;
constexpr int64_t kStrideA = kMostDepth + 16;

constexpr int64_t kStepsPerFetch = 8;

// A row of tiles: where its inputs are, and where its result goes. b is packed tile after tile.
struct Strip {
  const float* a;
  float* b;
  int64_t depth, tiles;
  const float* earlier;  // Sums to add, or null.
  Matrix out;            // Only whole vectors are written.
};

// The rows of the next strip. The last two share what is left: a tile of one or two rows would wait
// on latency.
inline int64_t strip_rows(int64_t left) {
  return left >= 2 * kTileRows ? kTileRows : even_piece(left, kTileRows);
}

struct AlreadyPacked {};

template <int kRows, int kVectors>
struct Tile {
  Vec sums[kRows][kVectors];

  // Calls body(sum, row, column) for each vector.
  template <class Body>
  SHARDWISE_INLINE void each(const Body& body) {
    SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
      SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) body(sums[i][j], i, j * kLanes);
    }
  }

  // Adds a column of a, whose words are `stride` apart, times a row of b.
  template <class Words>
  SHARDWISE_INLINE void add_product(const float* a, int64_t stride, const Vec (&row)[kVectors]) {
    each([&](Vec& sum, int i, int j) SHARDWISE_INLINE_LAMBDA {
      const Vec element = Vec(Bits{} + read<uint32_t>(a + i * stride));
      sum = Words::multiply_add(element, row[j / kLanes], sum);
    });
  }

  // One step along k. Given a reader as `source`, b comes from it and is packed for the tiles
  // below: those loads and stores hide behind the arithmetic.
  template <class Words, class Source>
  SHARDWISE_INLINE void step(const float* a, float* b, const Source& source, int64_t k,
                             int64_t column) {
    Vec row[kVectors];
    SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) {
      if constexpr (std::is_same_v<Source, AlreadyPacked>) {
        row[j] = load(b + j * kLanes);
      } else {
        row[j] = source.line(k)(column + j * kLanes, std::true_type{});
      }
    }
    if constexpr (!std::is_same_v<Source, AlreadyPacked>) {
      // Lines a power of two apart push each other out of the second cache, so ask again.
      if constexpr (Words::kPerWord == 1) {
        const char* line = source.matrix.template line<char>(k);
        __builtin_prefetch(line + column * Source::kBytesPerWord + kCacheLine, 0, 2);
      }
      SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) store(b + j * kLanes, row[j]);
    }
    add_product<Words>(a + k, kStrideA, row);
  }
};

template <class Words, int kRows, int kVectors, class Source>
__attribute__((noinline)) void multiply_strip(const Strip& strip, const Source source,
                                              Prefetcher& prefetcher) {
  const float* const a = strip.a;
  const int64_t depth = strip.depth;
  const int64_t stride = strip.out.line_stride, size = strip.out.element_size();
  float* b = strip.b;
  for (int64_t column = 0; column < strip.tiles * kTileColumns; column += kTileColumns) {
    char* const out = strip.out.data + column * size;
    Tile<kRows, kVectors> tile;
    tile.each([&](Vec& sum, int i, int j) SHARDWISE_INLINE_LAMBDA {
      sum = Vec{};
      if (j * sizeof(float) % kCacheLine != 0) return;
      // Or the accesses at the end would all miss at once, and stall the next tile.
      __builtin_prefetch(out + i * stride + j * size);
      if (strip.earlier) __builtin_prefetch(strip.earlier + column + i * kStrideSums + j);
    });
    int64_t k = 0;
    for (; k + kStepsPerFetch <= depth; k += kStepsPerFetch) {
      prefetcher.step();
      // Unrolled, because a core that runs two threads is short of instruction slots.
      SHARDWISE_UNROLL for (int i = 0; i < kStepsPerFetch; ++i, b += kTileColumns) {
        tile.template step<Words>(a, b, source, k + i, column);
      }
    }
    for (; k < depth; ++k, b += kTileColumns) tile.template step<Words>(a, b, source, k, column);
    if (const float* earlier = strip.earlier) {
      tile.each([&](Vec& sum, int i, int j) SHARDWISE_INLINE_LAMBDA {
        sum += load(earlier + column + i * kStrideSums + j);
      });
    }
    with_dtype(strip.out.dtype, [&](auto type) SHARDWISE_INLINE_LAMBDA {
      tile.each([&](Vec& sum, int i, int j) SHARDWISE_INLINE_LAMBDA {
        store(reinterpret_cast<decltype(type)*>(out + i * stride) + j, sum);
      });
    });
  }
}

}  // namespace shardwise
