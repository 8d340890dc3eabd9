// The weights of a run of rows: scores, exponentials, and their division by the sum.
#pragma once

#include <cmath>
#include <type_traits>

#include "exponential.h"
#include "rows.h"

namespace shardwise::softmax {

struct NoMask {};

constexpr float kNaN = std::numeric_limits<float>::quiet_NaN();

// Narrows the row past the keys that a mask hides at either end, as padding does.
inline const uint8_t* trim(Row& row, const uint8_t* mask) {
  const auto all_hidden = [](const uint8_t* bytes) {
    constexpr uint64_t kOnes = 0x0101010101010101;
    const uint64_t word = read<uint64_t>(bytes);
    return ((word - kOnes) & ~word & (kOnes << 7)) == 0;  // No byte is zero.
  };
  const auto block_hidden = [&](const uint8_t* at) { return all_hidden(at) && all_hidden(at + 8); };
  while (row.size() >= 16 && block_hidden(mask + row.size() - 16)) row.end -= 16;
  for (; row.size() >= 16 && block_hidden(mask); mask += 16) row.begin += 16;
  return mask;
}

template <class Bias>
SHARDWISE_INLINE Vec masked(Vec score, const Bias* mask, int64_t count) {
  const Vec bias = load(mask, count);
  return bias == -kInfinity ? bias : score + bias;
}

SHARDWISE_INLINE Vec masked(Vec score, const uint8_t* mask, int64_t count) {
  const Vec hidden = splat(-kInfinity);
  if (count >= kLanes) {
#if defined(SHARDWISE_AVX512)
    return _mm512_mask_mov_ps(score, _mm_cmpneq_epi8_mask(read<__m128i>(mask), __m128i{}), hidden);
#elif defined(SHARDWISE_AVX2)
    const __m128i bytes = _mm_loadl_epi64(reinterpret_cast<const __m128i*>(mask));
    return Ints(_mm256_cvtepu8_epi32(bytes)) == 0 ? score : hidden;
#endif
  }
  return load(mask, count) == 0 ? score : hidden;
}

// Writes the scores, with -inf where hidden and up to the end of the last step. Returns the
// largest that is not NaN.
template <class T, class Mask>
float write_scores(const T* x, const Mask* mask, const Mask* next_mask, float scale, int64_t size,
                   float* scores) {
  const Vec hidden = splat(-kInfinity);
  Vec tops[kSlots] = {hidden, hidden, hidden, hidden};
  for_vectors(0, size, [&](int64_t i, int64_t count, int slot) SHARDWISE_INLINE_LAMBDA {
    Vec score = load(x + i, count) * scale;
    if constexpr (!std::is_same_v<Mask, NoMask>) {
      prefetch(next_mask, i, slot);
      score = masked(score, mask + i, count);
    }
    score = first_lanes(score, count, hidden);
    store(scores + i, score);
    tops[slot] = max(score, tops[slot]);
  });
  for (int64_t i = round_up(size, kLanes); i % kStep != 0; i += kLanes) store(scores + i, hidden);
  return reduce_max(max(max(tops[0], tops[1]), max(tops[2], tops[3])));
}

// A row whose weights are known but not yet written.
template <class T>
struct Unwritten {
  RowWriter<T> writer;
  const float* terms = nullptr;
  float inverse = 0;

  SHARDWISE_INLINE Vec operator()(int64_t i, int64_t, int) const {
    return load(terms + i) * inverse;
  }
};

// Turns each score into e^(score - top), and returns their sum. Memory would be idle meanwhile, so
// this writes the previous row, and fetches the two that are needed next.
template <class T>
float exponentiate(float* scores, int64_t size, float top, const Unwritten<T> previous,
                   const T* next_x, const T* out) {
  const int64_t streamed = std::min(previous.writer.end_of_steps(), round_up(size, kStep));
  const auto add = [=](int64_t begin, int64_t end, Vec* sums) SHARDWISE_INLINE_LAMBDA {
    // Each step starts the next one's exponentials, or it would wait on one long chain. What the
    // last step starts is past the row, and is dropped.
    Exponential started[kSlots];
    for (int slot = 0; slot < kSlots; ++slot) {
      started[slot] = Exponential(load(scores + begin + slot * kLanes) - top);
    }
    for (int64_t i = begin; i < end; i += kStep) {
      if (i < streamed) previous.writer.stream_step(i, previous);
      Vec terms[kSlots];
      SHARDWISE_UNROLL for (int slot = 0; slot < kSlots; ++slot) {
        const int64_t at = i + slot * kLanes;
        prefetch(next_x, at, slot);
        prefetch(out, at, slot);
        terms[slot] = std::is_same_v<T, float> ? started[slot].value(kFineFit)
                                               : started[slot].value(kCoarseFit);
        started[slot] = Exponential(load(scores + at + kStep) - top);
        store(scores + at, terms[slot]);
      }
      sums[0] += (terms[0] + terms[1]) + (terms[2] + terms[3]);
    }
  };
  const float sum = sum_blocks(size, add);
  previous.writer.write(previous, streamed);
  return sum;
}

template <class T, class Mask>
void forward(const Rows& rows, const Strided& x, const Strided& mask, const float* sink, T* out,
             float* sink_weight) {
  const float scale = static_cast<float>(rows.problem.scale);
  // The work buffers come first, because `exponentiate` reads a step past their end.
  float *work = rows.buffer(0), *previous_work = rows.buffer(1);
  float *const spare_x = rows.buffer(2), *const spare_mask = rows.buffer(3);
  Unwritten<T> previous;
  rows.each([&](Row row, const Row& next) {
    const Mask *mask_row = nullptr, *next_mask = next.start<Mask>(mask);
    if constexpr (!std::is_same_v<Mask, NoMask>) mask_row = row.elements<Mask>(mask, spare_mask);
    if constexpr (std::is_same_v<Mask, uint8_t>) mask_row = trim(row, mask_row);
    const T *x_row = row.elements<T>(x, spare_x), *next_x = next.start<T>(x);
    const RowWriter<T> writer(rows.problem, row, out);
    const auto score_row = [&] {
      return write_scores(x_row, mask_row, next_mask, scale, row.size(), work);
    };

    const float sink_logit = sink ? sink[row.head] : -kInfinity;
    float top = std::max(score_row(), sink_logit);
    if (top == -kInfinity) top = 0;
    const float sink_term = sink ? std::exp(sink_logit - top) : 0;
    const float sum =
        sink_term + exponentiate(work, row.size(), top, previous, next_x, writer.wanted(next_x));
    const float inverse = sum == 0 ? 0 : 1 / sum;
    if (sink) sink_weight[row.index] = sink_logit == -kInfinity ? 0 : sink_term * inverse;

    previous = {writer, work, inverse};
    if (std::isnan(sum)) {
      // Hidden keys keep their zero, and only the scores tell which those are.
      score_row();
      for (int64_t i = 0; i < row.size(); i += kLanes) {
        store(work + i, load(work + i) == -kInfinity ? Vec{} : splat(kNaN));
      }
      previous.inverse = 1;
    }
    std::swap(work, previous_work);
  });
  previous.writer.write(previous);
}

}  // namespace shardwise::softmax
