// One matrix product, as a single thread computes it.
#pragma once

#include <algorithm>
#include <type_traits>

#include "../runtime.h"
#include "../simd.h"

namespace shardwise {

// What the codes of a quantized matrix mean. Codes and scales are contiguous, so a code's address
// tells its scale's. In step with _Quantized in ops/gmm/cpu.py.
struct Quantized {
  const char *codes, *scales;
  int64_t scale_dtype;
  int64_t bits;
  int64_t block_shift;  // A block has 1 << block_shift bytes of codes.
  float values[16];
};

// A matrix stored as lines of adjacent elements. The lines are its rows, or its columns if it is
// transposed. In step with Matrix in ops/gmm/cpu.py.
struct Matrix {
  char* data;
  int64_t dtype;
  int64_t transposed;
  int64_t line_stride;   // In bytes.
  int64_t group_stride;  // In bytes, to the next matrix of a stack.
  const int64_t* index;  // If given, line i is stored at place index[i].
  // Only of b. If given, the elements are codes, which decode to `dtype`.
  const Quantized* quantized = nullptr;

  int64_t element_size() const { return dtype == kFloat32 ? 4 : 2; }
  int64_t bytes(int64_t elements) const {
    return quantized ? elements * quantized->bits / 8 : elements * element_size();
  }

  template <class T>
  T* line(int64_t i) const {
    return reinterpret_cast<T*>(data + (index ? index[i] : i) * line_stride);
  }

  // The part that starts at this element.
  Matrix from(int64_t row, int64_t column) const {
    if (!data) return *this;
    const int64_t line = transposed ? column : row, element = transposed ? row : column;
    Matrix part = *this;
    part.data += bytes(element) + (index ? 0 : line * line_stride);
    if (index) part.index += line;
    return part;
  }

  Matrix group(int64_t i) const {
    Matrix part = *this;
    if (data) part.data += i * group_stride;
    return part;
  }
};

// out[m, n] = a[m, k] b[k, n] + addend[m, n] + left[m, rank] right[rank, n]. The addend may have no
// data, or be `out` itself. `out` is neither transposed nor indexed. Kernels never see the low-rank
// term: it is made part of their addend. In step with _PRODUCT in ops/dense.py.
struct Product {
  Matrix a, b, addend, out;
  int64_t m, n, k;
  Matrix left = {}, right = {};
  int64_t rank = 0;

  Product part(int64_t row, int64_t rows, int64_t column, int64_t columns) const {
    return {a.from(row, 0),
            b.from(0, column),
            addend.from(row, column),
            out.from(row, column),
            rows,
            columns,
            k,
            left.from(row, 0),
            right.from(0, column),
            rank};
  }
};

// Writes the first rows and columns of `sums` to `out`, rounded to its type.
inline void write_out(const float* sums, int64_t stride, int64_t rows, int64_t columns,
                      const Matrix& out) {
  with_dtype(out.dtype, [&](auto type) {
    for (int64_t i = 0; i < rows; ++i) {
      auto* line = out.line<decltype(type)>(i);
      for (int64_t j = 0; j < columns; j += kLanes) {
        store(line + j, load(sums + i * stride + j), columns - j);
      }
    }
  });
}

// Calls body(std::integral_constant<int, count>{}), for a positive count. More counts as kMost.
template <int kMost, class Body>
SHARDWISE_INLINE void with_constant(int64_t count, const Body& body) {
  if constexpr (kMost > 1) {
    if (count < kMost) return with_constant<kMost - 1>(count, body);
  }
  body(std::integral_constant<int, kMost>{});
}

// The size of the next piece, when `left` is cut into equal pieces of at most `most`.
inline int64_t even_piece(int64_t left, int64_t most) {
  return left <= most ? left : ceil_div(left, ceil_div(left, most));
}

}  // namespace shardwise
