// How the softmax kernels find, read and share out the rows of [batch, heads, queries, keys].
#pragma once

#include <algorithm>

#include "runtime.h"
#include "simd.h"

#define SHARDWISE_INLINE_LAMBDA __attribute__((always_inline))

namespace shardwise::softmax {

// These two are in step with the structures in ops/softmax/cpu.py.

struct Problem {
  int64_t batch, heads, queries, keys;
  int64_t first, last;  // Query i sees the keys i + first to i + last.
  int64_t dtype;
  double scale;
};

struct Strided {
  const void* data;
  int64_t batch, head, query, key;
};

struct Row {
  int64_t index, batch, head, query;
  int64_t begin, end;  // No key outside these is visible.

  Row(const Problem& problem, int64_t index)
      : index(index),
        batch(index / problem.queries / problem.heads),
        head(index / problem.queries % problem.heads),
        query(index % problem.queries),
        begin(std::clamp<int64_t>(query + problem.first, 0, problem.keys)),
        end(std::clamp<int64_t>(query + problem.last + 1, 0, problem.keys)) {}

  int64_t size() const { return end - begin; }

  template <class T>
  const T* start(const Strided& tensor) const {
    return static_cast<const T*>(tensor.data) + batch * tensor.batch + head * tensor.head +
           query * tensor.query + begin * tensor.key;
  }

  // The visible elements side by side: where they are, or else copied to `spare`.
  template <class T>
  const T* elements(const Strided& tensor, void* spare) const {
    const T* from = start<T>(tensor);
    if (tensor.key == 1) return from;
    T* to = static_cast<T*>(spare);
    if (tensor.key == 0) {
      std::fill_n(to, size(), *from);
    } else {
      for (int64_t i = 0; i < size(); ++i) to[i] = from[i * tensor.key];
    }
    return to;
  }
};

// Calls body(offset, count) for each vector of a row. Only the last can have count < kLanes, and
// elsewhere the count is a constant, so that partial loads and stores fold into whole ones.
template <class Body>
SHARDWISE_INLINE void for_vectors(int64_t begin, int64_t end, const Body& body) {
  int64_t i = begin;
#pragma GCC unroll 2
  for (; i + kLanes <= end; i += kLanes) body(i, kLanes);
  if (i < end) body(i, end - i);
}

// The sum of term(offset, count) over a row. Its error does not grow with the row's length.
template <class Term>
SHARDWISE_INLINE float sum_vectors(int64_t size, const Term& term) {
  constexpr int64_t kBlock = 64 * kLanes;
  double total = 0;
  for (int64_t block = 0; block < size; block += kBlock) {
    Vec sum = {};
    for_vectors(block, std::min(block + kBlock, size),
                [&](int64_t i, int64_t count) SHARDWISE_INLINE_LAMBDA { sum += term(i, count); });
    total += reduce_sum(sum);
  }
  return static_cast<float>(total);
}

// Writes a whole row of a contiguous result: value(offset, count) where visible, zero elsewhere.
template <class T, class Value>
SHARDWISE_INLINE void write_row(T* result, int64_t keys, const Row& row, const Value& value) {
  T* to = result + row.index * keys;
  if (row.begin > 0) std::memset(to, 0, row.begin * sizeof(T));
  T* visible = to + row.begin;
  for_vectors(0, row.size(), [&](int64_t i, int64_t count) SHARDWISE_INLINE_LAMBDA {
    store(visible + i, value(i, count), count);
  });
  if (row.end < keys) std::memset(to + row.end, 0, (keys - row.end) * sizeof(T));
}

// A thread's three buffers, each of one row of floats.
struct Buffers {
  float *work, *first_spare, *second_spare;
};

// Calls body(row, next_row, buffers) for every row.
template <class Body>
Status for_rows(const Problem& problem, int64_t threads, const Body& body) {
  // Tasks are long, or two threads would fault in, and clear, the same huge page of the result.
  constexpr int64_t kTasksPerThread = 4, kSmallestTask = 1 << 14;
  const int64_t rows = problem.batch * problem.heads * problem.queries;
  const int64_t rows_per_task =
      std::max(ceil_div(rows, kTasksPerThread * threads), ceil_div(kSmallestTask, problem.keys));
  const int64_t tasks = ceil_div(rows, rows_per_task), width = round_up(problem.keys, 16);
  return parallel_for(tasks, threads, [&](int64_t task) {
    float* memory = static_cast<float*>(scratch(3 * width * sizeof(float)));
    const Buffers buffers{memory, memory + width, memory + 2 * width};
    // Causal rows grow longer, and threads end together if the long ones go first.
    const int64_t begin = (tasks - 1 - task) * rows_per_task;
    const int64_t end = std::min(begin + rows_per_task, rows);
    Row row(problem, begin);
    for (int64_t index = begin + 1; index <= end; ++index) {
      const Row next(problem, std::min(index, end - 1));
      body(row, next, buffers);
      row = next;
    }
  });
}

}  // namespace shardwise::softmax
