// Shares out the rows of a memory-bound pass.
#pragma once

#include <algorithm>

#include "../runtime.h"
#include "../simd.h"

namespace shardwise {

constexpr int64_t kElementsPerTask = 1 << 15;

// Calls body(T{}, row) for every row, where T is the element type.
template <class Body>
Status for_each_row(int64_t rows, int64_t width, int64_t dtype, int64_t threads, const Body& body) {
  const int64_t per_task = ceil_div(kElementsPerTask, width);
  return with_dtype(dtype, [&](auto type) {
    return parallel_for(ceil_div(rows, per_task), threads, [&](int64_t task) {
      const int64_t stop = std::min(rows, (task + 1) * per_task);
      for (int64_t row = task * per_task; row < stop; ++row) body(type, row);
    });
  });
}

// Calls body(position, elements left) for each vector. Whole ones get a constant, which folds away.
template <class Body>
SHARDWISE_INLINE void for_each_vector(int64_t width, const Body& body) {
  int64_t j = 0;
  for (; j + kLanes <= width; j += kLanes) body(j, kLanes);
  if (j < width) body(j, width - j);
}

template <class T>
SHARDWISE_INLINE const T* at(T, const void* data, int64_t offset) {
  return static_cast<const T*>(data) + offset;
}

template <class T>
SHARDWISE_INLINE T* at(T, void* data, int64_t offset) {
  return static_cast<T*>(data) + offset;
}

}  // namespace shardwise
