// The product of a few rows, as in decoding. Packing b would take as long as using it, so it is
// read in place and in memory order, a few lines side by side.
#pragma once

#include "pack.h"

namespace shardwise {

constexpr int kStreams = 4;
constexpr int kDotRows = kRegisters * 3 / 4 / kStreams;
// Beyond these, packing b pays.
constexpr int kMostDotRows = 32;
constexpr int kMostWideningDotRows = 2 * kDotRows;  // Each pass widens b again.
constexpr int kMostDotColumns = 16;
constexpr int kMostScaledRows = 4;

// The lines are dealt into kStreams runs of this many. Long runs suit the CPU's own prefetcher.
inline int64_t run_length(int64_t lines) { return ceil_div(lines, kStreams); }

// One of the passes that are made over the same lines, each for a few rows of a.
struct Pass {
  int64_t index, count;
};

// Calls body(position, vector_of) along line `step` of each run, where vector_of(run) loads. Past
// the last line, the last is repeated. Each pass fetches its share of the lines that follow, so
// that memory never idles.
template <class Reader, class Body>
SHARDWISE_INLINE void sweep(const Reader& reader, int64_t step, Pass pass, const Body& body) {
  const auto place = [&](int s, int ahead = 0) {
    return std::min(s * run_length(reader.lines()) + step + ahead, reader.lines() - 1);
  };
  const decltype(reader.line(0)) lines[kStreams] = {reader.line(place(0)), reader.line(place(1)),
                                                    reader.line(place(2)), reader.line(place(3))};
  const char* next[kStreams];
  SHARDWISE_UNROLL for (int s = 0; s < kStreams; ++s) {
    next[s] = reader.matrix.template line<char>(place(s, 1));
  }
  const int64_t whole = reader.whole_words();
  const int64_t pace = ceil_div(kLanes * Reader::kBytesPerWord, pass.count);
  int64_t fetched = pass.index * (whole / kLanes) * pace;
  for (int64_t at = 0; at < whole; at += kLanes, fetched += pace) {
    SHARDWISE_UNROLL for (int s = 0; s < kStreams; ++s) __builtin_prefetch(next[s] + fetched, 0, 2);
    body(at, [&](int s) SHARDWISE_INLINE_LAMBDA { return lines[s](at, std::true_type{}); });
  }
  if (whole == reader.words()) return;
  Vec last[kStreams];
  SHARDWISE_UNROLL for (int s = 0; s < kStreams; ++s) last[s] = lines[s](whole, std::false_type{});
  body(whole, [&](int s) SHARDWISE_INLINE_LAMBDA { return last[s]; });
}

// The sum of each of four vectors' lanes.
SHARDWISE_INLINE Quad sum_each(const Vec (&v)[kStreams]) {
  const auto folded = [&](int i) { return fold(v[i], [](Quad a, Quad b) { return a + b; }); };
  const auto pairs = [](Quad a, Quad b) {
    return Quad{a[0], a[2], b[0], b[2]} + Quad{a[1], a[3], b[1], b[3]};
  };
  return pairs(pairs(folded(0), folded(1)), pairs(folded(2), folded(3)));
}

// b's lines run along k: each sum is a dot product.
template <class Words, int kRows, class Reader>
__attribute__((noinline)) void add_dot_products(const Reader b, int64_t step, Pass pass,
                                                const RowMajor a, const RowMajor sums) {
  Vec dots[kRows][kStreams];
  SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
    SHARDWISE_UNROLL for (int s = 0; s < kStreams; ++s) dots[i][s] = Vec{};
  }
  sweep(b, step, pass, [&](int64_t k, const auto& vector_of) SHARDWISE_INLINE_LAMBDA {
    // There are registers for the sums, these rows, and one vector of b.
    Vec rows[kRows];
    SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) rows[i] = load(a.at(i, k));
    SHARDWISE_UNROLL for (int s = 0; s < kStreams; ++s) {
      const Vec vector = vector_of(s);
      SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
        dots[i][s] = Words::multiply_add(rows[i], vector, dots[i][s]);
      }
    }
  });
  SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
    const Quad totals = sum_each(dots[i]);
    SHARDWISE_UNROLL for (int s = 0; s < kStreams; ++s) {
      const int64_t column = s * run_length(b.lines()) + step;
      if (column < b.lines()) *sums.at(i, column) += totals[s];
    }
  }
}

// b's lines run along n: each is scaled and added to each row of sums.
template <int kRows, class Reader>
void add_scaled_lines(const Reader b, const RowMajor a, const RowMajor sums) {
  const int64_t run = run_length(b.lines());
  for (int64_t k = 0; k < run; ++k) {
    const int64_t count = ceil_div(b.lines() - k, run);
    Vec scales[kRows][kStreams];
    for (int i = 0; i < kRows; ++i) {
      for (int s = 0; s < kStreams; ++s) scales[i][s] = splat(*a.at(i, s * run + k));
    }
    sweep(b, k, {0, 1}, [&](int64_t j, const auto& vector_of) SHARDWISE_INLINE_LAMBDA {
      const Vec vectors[kStreams] = {vector_of(0), vector_of(1), vector_of(2), vector_of(3)};
      SHARDWISE_UNROLL for (int i = 0; i < kRows; ++i) {
        Vec sum = scales[i][0] * vectors[0];
        SHARDWISE_UNROLL for (int s = 1; s < kStreams; ++s) {
          if (s < count) sum = fma(scales[i][s], vectors[s], sum);
        }
        store(sums.at(i, j), load(sums.at(i, j)) + sum);
      }
    });
  }
}

// Packs a, starts the sums from the addend, calls body(a, sums) and writes them out.
template <class Words, class Body>
void with_running_sums(const Product& p, const Body& body) {
  const int64_t a_stride = round_up(ceil_div(p.k, Words::kPerWord), kLanes) + kLanes;
  const int64_t sums_stride = round_up(p.n, kLanes) + kLanes;
  float* memory = static_cast<float*>(scratch(p.m * (a_stride + sums_stride) * sizeof(float)));
  const RowMajor a = {memory, a_stride}, sums = {a.at(p.m, 0), sums_stride};
  pack<Words>({p.a, p.m, p.k}, a);
  if (p.addend.data) {
    pack<FloatWords>({p.addend, p.m, p.n}, sums);
  } else {
    std::fill_n(sums.data, p.m * sums_stride, 0.0f);
  }
  body(a, sums);
  write_out(sums.data, sums.stride, p.m, p.n, p.out);
}

template <class Words>
void multiply_few_by_dots(const Product& p) {
  with_running_sums<Words>(p, [&](const RowMajor& a, const RowMajor& sums) {
    Words::template with_reader<true>({p.b, p.k, p.n}, [&](const auto& b) {
      for (int64_t step = 0; step < run_length(p.n); ++step) {
        Pass pass = {0, ceil_div(p.m, kDotRows)};
        for (int64_t row = 0, rows; row < p.m; row += rows, ++pass.index) {
          rows = even_piece(p.m - row, kDotRows);
          with_constant<kDotRows>(rows, [&](auto count) {
            add_dot_products<Words, count>(b, step, pass, a.from(row), sums.from(row));
          });
        }
      }
    });
  });
}

template <class Words>
void multiply_by_dots(const Product& p) {
  for (int64_t row = 0, rows; row < p.m; row += rows) {
    // With many rows and few columns, the packed rows stay in the first cache.
    rows = p.m <= kMostDotRows ? p.m : std::min<int64_t>(p.m - row, kDotRows);
    multiply_few_by_dots<Words>(p.part(row, rows, 0, p.n));
  }
}

inline void multiply_by_scaling(const Product& p) {
  with_running_sums<FloatWords>(p, [&](const RowMajor& a, const RowMajor& sums) {
    FloatWords::with_reader<false>({p.b, p.k, p.n}, [&](const auto& b) {
      with_constant<kMostScaledRows>(p.m, [&](auto rows) { add_scaled_lines<rows>(b, a, sums); });
    });
  });
}

}  // namespace shardwise
