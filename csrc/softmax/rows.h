// How the softmax kernels find, read and share out the rows of [batch, heads, queries, keys].
#pragma once

#include <algorithm>

#include "../runtime.h"
#include "../simd.h"

namespace shardwise::softmax {

// These two are in step with the structures in ops/softmax/cpu.py.

struct Problem {
  int64_t batch, heads, queries, keys;
  int64_t first, last;  // Query i sees the keys i + first to i + last.
  int64_t dtype;
  int64_t bypass_cache;  // The result is in no cache, and starts at a multiple of 64 bytes.
  double scale;

  bool streams() const { return bypass_cache && keys % 16 == 0; }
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

// Loops take this many vectors at a time, each in a slot of its own, to hide their latency.
constexpr int kSlots = 4;
constexpr int kStep = kSlots * kLanes;

// Calls body(offset, count, slot) for each vector of a row. Only the last can have count < kLanes.
// In the main loop, count and slot are constants that fold away.
template <class Body>
SHARDWISE_INLINE void for_vectors(int64_t begin, int64_t end, const Body& body) {
  int64_t i = begin;
  for (; i + kStep <= end; i += kStep) {
#pragma GCC unroll 4
    for (int slot = 0; slot < kSlots; ++slot) body(i + slot * kLanes, kLanes, slot);
  }
  for (; i < end; i += kLanes) body(i, end - i, 0);
}

#ifdef SHARDWISE_AVX2
using shardwise::load;

// One byte shuffle, where the general load takes a widening and a shift.
SHARDWISE_INLINE Vec load(const bf16* from, int64_t count) {
  if (count < kLanes) return shardwise::load(from, count);
  const Bits sources = Bits(lane_index()) * 0x02020000u + 0x01008080u;
  const __m256i twice = _mm256_broadcastsi128_si256(read<__m128i>(from));
  return Vec(_mm256_shuffle_epi8(twice, __m256i(sources)));
}
#endif

SHARDWISE_INLINE Vec first_lanes(Vec v, int64_t count, Vec fill) {
  if (count >= kLanes) return v;
  return lane_index() < static_cast<int32_t>(count) ? v : fill;
}

// Calls add(begin, end, sums) on blocks of a row, and totals what it adds to the kSlots sums. With
// short blocks, the error does not grow with the row's length.
template <class Add>
SHARDWISE_INLINE float sum_blocks(int64_t size, const Add& add) {
  constexpr int64_t kBlock = 32 * kStep;
  double total = 0;
  for (int64_t block = 0; block < size; block += kBlock) {
    Vec sums[kSlots] = {};
    add(block, std::min(block + kBlock, size), sums);
    total += reduce_sum((sums[0] + sums[1]) + (sums[2] + sums[3]));
  }
  return static_cast<float>(total);
}

// Asks for row[i] ahead of its use, once per cache line. It may lie past the tensor's end.
template <class T>
SHARDWISE_INLINE void prefetch(const T* row, int64_t i, int slot) {
  if (slot * kLanes * sizeof(T) % 64 != 0) return;
  const uintptr_t address = reinterpret_cast<uintptr_t>(row) + i * sizeof(T);
  __builtin_prefetch(reinterpret_cast<const void*>(address), 0, 2);
}

#if defined(SHARDWISE_AVX512) || defined(SHARDWISE_AVX2)
constexpr bool kCanStream = true;

// A store that goes past the cache, so that the old contents of the line are not fetched first.
template <class T>
SHARDWISE_INLINE void stream(T* to, Vec v) {
  T lanes[kLanes];
  store(lanes, v);
  if constexpr (sizeof lanes == 16) {
    _mm_stream_si128(reinterpret_cast<__m128i*>(to), read<__m128i>(lanes));
  } else if constexpr (sizeof lanes == 32) {
    _mm256_stream_si256(reinterpret_cast<__m256i*>(to), read<__m256i>(lanes));
  } else {
    _mm512_stream_si512(reinterpret_cast<__m512i*>(to), read<__m512i>(lanes));
  }
}

#ifdef SHARDWISE_AVX2
// Rounding takes much of the time here. Two vectors share a store, and NaN needs no case of its
// own: ours have zeros in their low bits.
SHARDWISE_INLINE void stream_pair(bf16* to, Vec first, Vec second) {
  const auto rounded = [](Bits v) { return __m256i((v + 0x7fffu + ((v >> 16) & 1u)) >> 16); };
  const __m256i mixed = _mm256_packus_epi32(rounded(Bits(first)), rounded(Bits(second)));
  _mm256_stream_si256(reinterpret_cast<__m256i*>(to), _mm256_permute4x64_epi64(mixed, 0xd8));
}
#endif

inline void finish_streams() { _mm_sfence(); }
#else
constexpr bool kCanStream = false;

template <class T>
void stream(T* to, Vec v) {
  store(to, v);
}

inline void finish_streams() {}
#endif

template <class T>
SHARDWISE_INLINE void stream_pair(T* to, Vec first, Vec second) {
  stream(to, first);
  stream(to + kLanes, second);
}

// One row of a contiguous result.
template <class T>
class RowWriter {
 public:
  RowWriter() = default;  // Of no keys.

  RowWriter(const Problem& problem, const Row& row, T* result)
      : before_(row.begin),
        size_(row.size()),
        after_(problem.keys - row.end),
        visible_(result + row.index * problem.keys + row.begin),
        streams_(kCanStream && problem.streams() && row.begin % 16 == 0) {}

  // What to prefetch before writing. A streamed row needs nothing, and gives `instead`.
  const T* wanted(const T* instead) const { return streams_ ? instead : visible_; }

  // The visible keys before this one can be streamed a step at a time, between other work.
  int64_t end_of_steps() const { return streams_ ? size_ / kStep * kStep : 0; }

  template <class Value>
  SHARDWISE_INLINE void stream_step(int64_t i, const Value& value) const {
    const auto at = [&](int slot) SHARDWISE_INLINE_LAMBDA {
      return value(i + slot * kLanes, kLanes, slot);
    };
    stream_pair(visible_ + i, at(0), at(1));
    stream_pair(visible_ + i + 2 * kLanes, at(2), at(3));
  }

  // Writes value(offset, count, slot) where the row is visible, and zero elsewhere. The first
  // `streamed` visible keys are done already.
  template <class Value>
  SHARDWISE_INLINE void write(const Value& value, int64_t streamed = 0) const {
    T* to = visible_;
    if (!streams_) {
      if (before_ > 0) std::memset(to - before_, 0, before_ * sizeof(T));
      for_vectors(0, size_, [=](int64_t i, int64_t count, int slot) SHARDWISE_INLINE_LAMBDA {
        store(to + i, value(i, count, slot), count);
      });
      if (after_ > 0) std::memset(to + size_, 0, after_ * sizeof(T));
      return;
    }
    const int64_t size = size_, end = size_ + after_;
    int64_t i = -before_;
    for (; i < 0; i += kLanes) stream(to + i, Vec{});
    for (i = streamed; i + kStep <= size; i += kStep) stream_step(i, value);
    for (; i < size; i += kLanes)
      stream(to + i, first_lanes(value(i, size - i, 0), size - i, Vec{}));
    for (; i < end; i += kLanes) stream(to + i, Vec{});
  }

 private:
  int64_t before_ = 0, size_ = 0, after_ = 0;
  T* visible_ = nullptr;
  bool streams_ = false;
};

// Consecutive rows, which one thread takes in order.
struct Rows {
  const Problem& problem;
  int64_t begin, end;

  // One of this thread's kBuffers buffers, each of one row of floats.
  static constexpr int kBuffers = 4;
  float* buffer(int number) const {
    const int64_t width = round_up(problem.keys, kStep);
    return static_cast<float*>(scratch(kBuffers * width * sizeof(float))) + number * width;
  }

  // Calls body(row, next_row) for every row.
  template <class Body>
  SHARDWISE_INLINE void each(const Body& body) const {
    Row row(problem, begin);
    for (int64_t index = begin + 1; index <= end; ++index) {
      const Row next(problem, std::min(index, end - 1));
      body(row, next);
      row = next;
    }
  }
};

// Shares out the rows, and calls body(rows) for each share.
template <class Body>
Status for_rows(const Problem& problem, int64_t threads, const Body& body) {
  // Tasks are long, or two threads would fault in, and clear, the same huge page of the result.
  constexpr int64_t kTasksPerThread = 4, kSmallestTask = 1 << 14;
  const int64_t rows = problem.batch * problem.heads * problem.queries;
  const int64_t rows_per_task =
      std::max(ceil_div(rows, kTasksPerThread * threads), ceil_div(kSmallestTask, problem.keys));
  const int64_t tasks = ceil_div(rows, rows_per_task);
  return parallel_for(tasks, threads, [&](int64_t task) {
    // Causal rows grow longer, and threads end together if the long ones go first.
    const int64_t begin = (tasks - 1 - task) * rows_per_task;
    body(Rows{problem, begin, std::min(begin + rows_per_task, rows)});
    finish_streams();
  });
}

}  // namespace shardwise::softmax
