// Copies a block of an operand into the order and the type that the tile kernel reads.
//
// Packed memory is made of 32-bit words. A word is a float or, where the CPU can multiply bf16,
// two bf16 that are neighbours along k. What a vector holds beyond the block's edge is zero.
#pragma once

#include "product.h"

namespace shardwise {

constexpr int64_t kCacheLine = 64;
// A block's lines are too short for the CPU's own prefetcher to get going.
constexpr int64_t kLinesAhead = 4;

struct RowMajor {
  float* data;
  int64_t stride;

  float* at(int64_t row, int64_t column) const { return data + row * stride + column; }
  Matrix matrix() const { return {reinterpret_cast<char*>(data), kFloat32, 0, 4 * stride, 0, {}}; }
  RowMajor from(int64_t row, int64_t column = 0) const { return {at(row, column), stride}; }
};

// The first rows and columns of a matrix.
struct Block {
  Matrix matrix;
  int64_t line_count, length;

  Block(const Matrix& source, int64_t rows, int64_t columns)
      : matrix(source),
        line_count(source.transposed ? columns : rows),
        length(source.transposed ? rows : columns) {}

  SHARDWISE_INLINE void prefetch_line(int64_t i) const {
    if (i >= line_count) return;
    const char* line = matrix.line<char>(i);
    const int64_t bytes = matrix.bytes(length);
    for (int64_t at = 0; at < bytes; at += kCacheLine) __builtin_prefetch(line + at);
  }
};

// A reader shows a block as `lines()` lines of `words()` words. `line(i)` is a function from a
// word's position to the vector that starts there. Vectors that start before `whole_words()` are
// complete, and can be read faster by passing std::true_type.

template <class T>
struct Widened : Block {
  static constexpr int64_t kBytesPerWord = sizeof(T);
  int64_t lines() const { return line_count; }
  int64_t words() const { return length; }
  int64_t whole_words() const { return length / kLanes * kLanes; }
  auto line(int64_t i) const {
    return [from = matrix.line<const T>(i), size = length](int64_t at, auto whole) {
      return whole ? load(from + at) : load(from + at, size - at);
    };
  }
};

#ifdef SHARDWISE_AVX512_BF16
// Pairs of neighbours in a line.
struct PairsAlong : Block {
  static constexpr int64_t kBytesPerWord = 4;
  int64_t lines() const { return line_count; }
  int64_t words() const { return ceil_div(length, 2); }
  int64_t whole_words() const { return length / (2 * kLanes) * kLanes; }
  auto line(int64_t i) const {
    return [from = matrix.line<const bf16>(i), size = length](int64_t at, auto whole) {
      if (whole) return read<Vec>(from + 2 * at);
      return Vec(_mm512_maskz_loadu_epi16((uint64_t{1} << (size - 2 * at)) - 1, from + 2 * at));
    };
  }
};

// Pairs from neighbouring lines.
struct PairsAcross : Block {
  int64_t lines() const { return ceil_div(line_count, 2); }
  int64_t words() const { return length; }
  int64_t whole_words() const { return length / kLanes * kLanes; }
  auto line(int64_t i) const {
    const bool paired = 2 * i + 1 < line_count;
    const bf16 *even = matrix.line<bf16>(2 * i), *odd = matrix.line<bf16>(2 * i + paired);
    return [even, odd, keep = paired ? ~0u : 0u, size = length](int64_t at, auto whole) {
      const int64_t count = whole ? kLanes : size - at;
      return Vec(Bits(load(even + at, count)) >> 16 | (Bits(load(odd + at, count)) & keep));
    };
  }
};
#endif

SHARDWISE_INLINE void transpose(Vec (&v)[kLanes]) {
#if defined(SHARDWISE_AVX512) || defined(SHARDWISE_AVX2)
#ifdef SHARDWISE_AVX512
#define SHARDWISE_SHUFFLE _mm512_shuffle_ps
#else
#define SHARDWISE_SHUFFLE _mm256_shuffle_ps
#endif
  // Each 4 x 4 square in place, and then the squares.
  SHARDWISE_UNROLL for (int i = 0; i < kLanes; i += 4) {
    const Vec low01 = SHARDWISE_SHUFFLE(v[i], v[i + 1], 0x44);
    const Vec high01 = SHARDWISE_SHUFFLE(v[i], v[i + 1], 0xee);
    const Vec low23 = SHARDWISE_SHUFFLE(v[i + 2], v[i + 3], 0x44);
    const Vec high23 = SHARDWISE_SHUFFLE(v[i + 2], v[i + 3], 0xee);
    v[i] = SHARDWISE_SHUFFLE(low01, low23, 0x88);
    v[i + 1] = SHARDWISE_SHUFFLE(low01, low23, 0xdd);
    v[i + 2] = SHARDWISE_SHUFFLE(high01, high23, 0x88);
    v[i + 3] = SHARDWISE_SHUFFLE(high01, high23, 0xdd);
  }
#undef SHARDWISE_SHUFFLE
  SHARDWISE_UNROLL for (int i = 0; i < 4; ++i) {
#ifdef SHARDWISE_AVX512
    const Vec low01 = _mm512_shuffle_f32x4(v[i], v[i + 4], 0x44);
    const Vec high01 = _mm512_shuffle_f32x4(v[i], v[i + 4], 0xee);
    const Vec low23 = _mm512_shuffle_f32x4(v[i + 8], v[i + 12], 0x44);
    const Vec high23 = _mm512_shuffle_f32x4(v[i + 8], v[i + 12], 0xee);
    v[i] = _mm512_shuffle_f32x4(low01, low23, 0x88);
    v[i + 4] = _mm512_shuffle_f32x4(low01, low23, 0xdd);
    v[i + 8] = _mm512_shuffle_f32x4(high01, high23, 0x88);
    v[i + 12] = _mm512_shuffle_f32x4(high01, high23, 0xdd);
#else
    const Vec low = _mm256_permute2f128_ps(v[i], v[i + 4], 0x20);
    v[i + 4] = _mm256_permute2f128_ps(v[i], v[i + 4], 0x31);
    v[i] = low;
#endif
  }
#else
  const Vec a = v[0], b = v[1], c = v[2], d = v[3];
  SHARDWISE_UNROLL for (int i = 0; i < 4; ++i) v[i] = Vec{a[i], b[i], c[i], d[i]};
#endif
}

template <class Reader>
void pack_lines(const Reader reader, const RowMajor target) {
  const int64_t whole = reader.whole_words();
  for (int64_t i = 0; i < reader.lines(); ++i) {
    reader.prefetch_line(i + kLinesAhead);
    const auto line = reader.line(i);
    for (int64_t j = 0; j < whole; j += kLanes) store(target.at(i, j), line(j, std::true_type{}));
    if (whole < reader.words()) store(target.at(i, whole), line(whole, std::false_type{}));
  }
}

template <class Reader>
void pack_transposed(const Reader reader, const RowMajor target) {
  const int64_t lines = reader.lines(), words = reader.words(), whole = reader.whole_words();
  for (int64_t i = 0; i < lines; i += kLanes) {
    int64_t j = 0;
    for (; i + kLanes <= lines && j < whole; j += kLanes) {
      Vec square[kLanes];
      SHARDWISE_UNROLL for (int l = 0; l < kLanes; ++l) {
        square[l] = reader.line(i + l)(j, std::true_type{});
      }
      transpose(square);
      SHARDWISE_UNROLL for (int l = 0; l < kLanes; ++l) store(target.at(j + l, i), square[l]);
    }
    for (; j < words; j += kLanes) {
      Vec square[kLanes] = {};
      for (int l = 0; l < kLanes && i + l < lines; ++l) {
        const auto line = reader.line(i + l);
        square[l] = j < whole ? line(j, std::true_type{}) : line(j, std::false_type{});
      }
      transpose(square);
      for (int l = 0; l < kLanes && j + l < words; ++l) store(target.at(j + l, i), square[l]);
    }
  }
}

// The two kinds of word. `with_reader` calls body(reader) with the block's reader, and
// `k_along_lines` tells it which way the summed dimension runs.

struct FloatWords {
  static constexpr int64_t kPerWord = 1;

  template <bool k_along_lines, class Body>
  static SHARDWISE_INLINE void with_reader(const Block& block, const Body& body) {
    with_dtype(block.matrix.dtype, [&](auto type) { body(Widened<decltype(type)>{block}); });
  }

  static SHARDWISE_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
#if (defined(SHARDWISE_AVX2) || defined(__AVX512F__)) && !defined(__clang__)
    // Left to choose the instruction's form and place, GCC spills a tile's sums.
    asm volatile("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
#else
    return fma(a, b, sum);
#endif
  }
};

#ifdef SHARDWISE_AVX512_BF16
struct PairWords {
  static constexpr int64_t kPerWord = 2;

  template <bool k_along_lines, class Body>
  static SHARDWISE_INLINE void with_reader(const Block& block, const Body& body) {
    body(std::conditional_t<k_along_lines, PairsAlong, PairsAcross>{block});
  }

  static SHARDWISE_INLINE Vec multiply_add(Vec a, Vec b, Vec sum) {
    return _mm512_dpbf16_ps(sum, __m512bh(a), __m512bh(b));
  }
};
#endif

// Packs a block whose columns are k, like a's, or whose rows are, like b's.
template <class Words, bool k_is_columns = true>
void pack(const Block& block, const RowMajor& target) {
  if (block.matrix.transposed) {
    Words::template with_reader<!k_is_columns>(
        block, [&](const auto& reader) { pack_transposed(reader, target); });
  } else {
    Words::template with_reader<k_is_columns>(
        block, [&](const auto& reader) { pack_lines(reader, target); });
  }
}

}  // namespace shardwise
