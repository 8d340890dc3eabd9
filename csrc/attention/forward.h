// A chunk's output, a block of keys at a time. Each column keeps its largest score so far, and its
// sums are rescaled when that grows.
#pragma once

#include <cmath>

#include "chunk.h"

namespace shardwise::attention {

class Forward : ChunkPass {
 public:
  Forward(const Problem& problem, const Chunk& chunk) : ChunkPass(problem, chunk) {
    Workspace([&](Workspace& memory) {
      rows_ = memory.take(count_, std::max(p_.key_size, p_.value_size));
      queries_ = memory.take(p_.key_size, count_);
      sums_ = memory.take(p_.value_size, count_);
      keys_ = memory.take(kBlockKeys, p_.key_size);
      values_ = memory.take(kBlockKeys, p_.value_size);
      scores_ = memory.take(kBlockKeys, kTileColumns);
    });
  }

  void run(const Heads& q, const Heads& k, const Heads& v, const float* sink, const Heads& out,
           float* lse) {
    read_queries(q, rows_, queries_);
    start(sink);
    for_blocks([&](Range keys) {
      pack<FloatWords>({rows_of(k, keys), keys.size(), p_.key_size}, keys_);
      pack<FloatWords>({rows_of(v, keys), keys.size(), p_.value_size}, values_);
      Prefetcher next[] = {fetching(k, after(keys), p_.key_size),
                           fetching(v, after(keys), p_.value_size)};
      for_panels(keys, [&](const Panel& panel, auto vectors) { add<vectors>(keys, panel, next); });
    });
    for (int64_t c = 0; c < count_; ++c) lse[place(c)] = tops_[c] + std::log(masses_[c]);
    for (int64_t c = 0; c < count_; c += kLanes) {
      const Vec inverse = 1.0f / load(masses_ + c);
      for (int64_t i = 0; i < p_.value_size; ++i) {
        store(sums_.at(i, c), load(sums_.at(i, c)) * inverse);
      }
    }
    write(sums_, p_.value_size, rows_, out);
  }

 private:
  void start(const float* sink) {
    std::fill(sums_.data, sums_.at(p_.value_size, 0), 0.0f);
    for (int64_t c = 0; c < count_; c += kLanes) {
      Vec logit = splat(-kInfinity);
      for (int lane = 0; sink && lane < kLanes; ++lane) logit[lane] = sink[heads_[c + lane]];
      // A top is never -inf, so a hidden score minus it is never NaN.
      const Vec top = max(splat(std::numeric_limits<float>::lowest()), logit);
      store(tops_ + c, top);
      store(masses_ + c, softmax::weight(logit - top));
    }
  }

  template <int kVectors>
  void add(Range keys, const Panel& panel, Prefetcher (&next)[2]) {
    const int64_t c = panel.columns.begin, first = panel.rows.begin, rows = panel.rows.size();
    const RowMajor scores = scores_.from(first);
    multiply<kPlain, kVectors>(keys_.from(first), rows, queries_.from(0, c), p_.key_size, scores,
                               next[0]);
    if (p_.cap != 0) {
      const Vec cap = splat(p_.cap), inverse = splat(1 / p_.cap);
      each<kVectors>(panel.rows, [=](float* at, int64_t, int) SHARDWISE_INLINE_LAMBDA {
        store(at, cap * tanh(load(at) * inverse));
      });
    }
    for_edges(panel, [&](Range edge) {
      each<kVectors>(edge, [&](float* at, int64_t i, int j) SHARDWISE_INLINE_LAMBDA {
        store(at, sees(c + j * kLanes, keys.begin + i) ? load(at) : splat(-kInfinity));
      });
    });

    Vec top[kVectors], mass[kVectors] = {};
    SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) top[j] = load(tops_ + c + j * kLanes);
    each<kVectors>(panel.rows, [&](float* at, int64_t, int j)
                                   SHARDWISE_INLINE_LAMBDA { top[j] = max(load(at), top[j]); });
    each<kVectors>(panel.rows, [&](float* at, int64_t, int j) SHARDWISE_INLINE_LAMBDA {
      const Vec weight = softmax::weight(load(at) - top[j]);
      store(at, weight);
      mass[j] += weight;
    });
    float factors[kTileColumns];
    SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) {
      const int64_t at = c + j * kLanes;
      const Vec factor = softmax::weight(load(tops_ + at) - top[j]);
      store(factors + j * kLanes, factor);
      store(tops_ + at, top[j]);
      store(masses_ + at, fma(load(masses_ + at), factor, mass[j]));
    }
    multiply<kTransposed, kVectors>(values_.from(first), p_.value_size, scores, rows,
                                    sums_.from(0, c), next[1], AddToScaled{factors});
  }

  // Calls body(address, row, vector's number) for the scores of these rows.
  template <int kVectors, class Body>
  SHARDWISE_INLINE void each(Range rows, const Body& body) const {
    const RowMajor scores = scores_;
    for (int64_t i = rows.begin; i < rows.end; ++i) {
      SHARDWISE_UNROLL for (int j = 0; j < kVectors; ++j) body(scores.at(i, j * kLanes), i, j);
    }
  }

  RowMajor rows_, queries_, sums_, keys_, values_, scores_;
  float tops_[kChunkColumns], masses_[kChunkColumns];
};

}  // namespace shardwise::attention
