// A chunk's gradients. Its weights are rebuilt from `lse`, once, and serve all three.
//
// The queries' gradient is the chunk's own. Those of the keys and values are sums over chunks,
// which add their terms in turn, from a document's last chunk to its first. So the bits do not
// depend on the threads, and all of them can work on one head of one document.
#pragma once

#include <thread>

#include "chunk.h"

namespace shardwise::attention {

// The gradient of the keys or of the values. `sums` is fp32, and may be the result itself.
struct Summed {
  Heads sums, result;
};

// How far each chunk has come. Chunks are started in order, so the one awaited is under way.
class Turns {
 public:
  explicit Turns(size_t chunks) : added_(chunks) {}

  void pass(int64_t chunk, int64_t keys) { added_[chunk].store(keys, std::memory_order_release); }

  void await(int64_t chunk, int64_t keys) const {
    while (added_[chunk].load(std::memory_order_acquire) < keys) std::this_thread::yield();
  }

 private:
  std::vector<std::atomic<int64_t>> added_;
};

class Backward : ChunkPass {
 public:
  Backward(const Problem& problem, const Chunk& chunk) : ChunkPass(problem, chunk) {
    Workspace([&](Workspace& memory) {
      for (auto [side, size] : {std::pair{&key_, p_.key_size}, {&value_, p_.value_size}}) {
        *side = {size, memory.take(count_, size), memory.take(size, count_),
                 memory.take(kBlockKeys, size), memory.take(kBlockKeys, count_)};
      }
      terms_ = memory.take(kBlockKeys, std::max(p_.key_size, p_.value_size));
      grad_queries_ = memory.take(p_.key_size, count_);
    });
  }

  void run(const Heads& grad, const Heads& q, const Heads& k, const Heads& v, const Heads& out,
           const float* lse, const Heads& grad_q, const Summed& grad_k, const Summed& grad_v,
           Turns& turns, int64_t number) {
    read_queries(q, key_.rows, key_.columns);
    read_gradient(grad, out, lse);
    std::fill(grad_queries_.data, grad_queries_.at(p_.key_size, 0), 0.0f);
    for_blocks([&](Range keys) {
      pack<FloatWords>({rows_of(k, keys), keys.size(), p_.key_size}, key_.block);
      pack<FloatWords>({rows_of(v, keys), keys.size(), p_.value_size}, value_.block);
      // Later chunks see later keys, so if the next one does not see a key, none of them does.
      const Range next = {chunk_.columns.end, chunk_.columns.end + 1};
      const bool is_first =
          chunk_.later < 0 || keys_seen(p_, next).begin >= keys.begin + kBlockKeys;
      const Range summed = is_first ? Range{} : keys;
      Prefetcher wanted[] = {fetching(k, after(keys), p_.key_size),
                             fetching(v, after(keys), p_.value_size),
                             fetching(grad_v.sums, summed, p_.value_size)};
      for_panels(keys,
                 [&](const Panel& panel, auto vectors) { add<vectors>(keys, panel, wanted); });
      sum_over_columns(value_, keys, wanted[2]);
      if (!is_first) turns.await(chunk_.later, keys.end);
      hand_on(value_.size, keys, is_first, grad_v);
      Prefetcher key_sums = fetching(grad_k.sums, summed, p_.key_size);
      sum_over_columns(key_, keys, key_sums);
      hand_on(key_.size, keys, is_first, grad_k);
      turns.pass(number, keys.end);
    });
    scale(grad_queries_, p_.key_size, count_);
    write(grad_queries_, p_.key_size, key_.rows, grad_q);
  }

 private:
  // Keys meet the queries, and values meet the output's gradient.
  struct Side {
    int64_t size;
    RowMajor rows, columns;  // What they meet, both ways round.
    RowMajor block;
    RowMajor factors;  // Of `rows`, in the block's gradient: the scores' gradient, or the weights.
  };

  void read_gradient(const Heads& grad, const Heads& out, const float* lse) {
    const int64_t size = p_.value_size;
    pack<FloatWords>({rows_of(grad), count_, size}, value_.rows);
    transpose(value_.rows, count_, size, value_.columns);
    const Block outputs = {rows_of(out), count_, size};
    with_dtype(out.dtype, [&](auto type) {
      for (int64_t c = 0; c < count_; ++c) {
        outputs.prefetch_line(c + kLinesAhead);
        const auto* line = outputs.matrix.line<decltype(type)>(c);
        Vec dot = {};
        for (int64_t j = 0; j < size; j += kLanes) {
          dot = fma(load(line + j, size - j), load(value_.rows.at(c, j)), dot);
        }
        dots_[c] = reduce_sum(dot);
        lse_[c] = lse[place(c)];
      }
    });
  }

  template <int kVectors>
  void add(Range keys, const Panel& panel, Prefetcher (&wanted)[3]) {
    const int64_t c = panel.columns.begin, first = panel.rows.begin, rows = panel.rows.size();
    const RowMajor weights = value_.factors.from(0, c), grads = key_.factors.from(0, c);
    multiply<kPlain, kVectors>(key_.block.from(first), rows, key_.columns.from(0, c), key_.size,
                               weights.from(first), wanted[0]);
    multiply<kPlain, kVectors>(value_.block.from(first), rows, value_.columns.from(0, c),
                               value_.size, grads.from(first), wanted[1]);
    const auto each = [&](Range some, const auto& body) SHARDWISE_INLINE_LAMBDA {
      for (int64_t i = some.begin; i < some.end; ++i) {
        SHARDWISE_UNROLL for (int j = 0; j < kVectors * kLanes; j += kLanes) {
          body(weights.at(i, j), grads.at(i, j), i, c + j);
        }
      }
    };
    const auto differentiate = [&](auto is_capped) SHARDWISE_INLINE_LAMBDA {
      const Vec cap = splat(p_.cap), inverse = splat(is_capped ? 1 / p_.cap : 0);
      each(panel.rows, [&](float* weight, float* grad, int64_t, int64_t j) SHARDWISE_INLINE_LAMBDA {
        Vec score = load(weight), slope = load(grad) - load(dots_ + j);
        if constexpr (is_capped) {
          const Vec t = tanh(score * inverse);
          score = cap * t;
          slope *= fma(-t, t, splat(1));
        }
        const Vec value = softmax::weight(score - load(lse_ + j));
        store(weight, value);
        store(grad, value * slope);
      });
    };
    p_.cap != 0 ? differentiate(std::true_type{}) : differentiate(std::false_type{});
    for_edges(panel, [&](Range edge) {
      each(edge, [&](float* weight, float* grad, int64_t i, int64_t j) SHARDWISE_INLINE_LAMBDA {
        const Ints is_seen = sees(j, keys.begin + i);
        store(weight, is_seen ? load(weight) : Vec{});
        store(grad, is_seen ? load(grad) : Vec{});
      });
    });
    multiply<kTransposed, kVectors>(key_.block.from(first), key_.size, grads.from(first), rows,
                                    grad_queries_.from(0, c), wanted[2], Add{});
  }

  // The chunk's terms of a block's gradient. A strip of keys reads only the columns that see some
  // of it, whose panels have written all of it.
  void sum_over_columns(const Side& side, Range keys, Prefetcher& prefetcher) {
    const auto column_of = [&](int64_t token) {
      return std::clamp<int64_t>(token * p_.group - chunk_.columns.begin, 0, count_);
    };
    for (int64_t j = 0; j < side.size; j += kTileColumns) {
      with_constant<kTileVectors>(ceil_div(side.size - j, kLanes), [&](auto vectors) {
        for (int64_t i = 0; i < keys.size(); i += kTileRows) {
          const int64_t rows = std::min<int64_t>(kTileRows, keys.size() - i), key = keys.begin + i;
          const Range seeing = {column_of(key), column_of(key + rows - 1 + p_.window)};
          multiply<kPlain, vectors>(side.factors.from(i, seeing.begin), rows,
                                    side.rows.from(seeing.begin, j), seeing.size(),
                                    terms_.from(i, j), prefetcher);
        }
      });
    }
  }

  // Adds the later chunks' sums to the terms. Keys that no earlier chunk sees are then finished.
  void hand_on(int64_t size, Range keys, bool is_first, const Summed& to) {
    const Block sums = {rows_of(to.sums, keys), keys.size(), size};
    for (int64_t i = 0; !is_first && i < keys.size(); ++i) {
      sums.prefetch_line(i + kLinesAhead);
      for (int64_t j = 0; j < size; j += kLanes) {
        const Vec sum = load(sums.matrix.line<float>(i) + j, size - j);
        store(terms_.at(i, j), load(terms_.at(i, j)) + sum);
      }
    }
    const int64_t seen_earlier = ceil_div(chunk_.columns.begin, p_.group);
    const int64_t open = std::clamp<int64_t>(seen_earlier - keys.begin, 0, keys.size());
    write_out(terms_.data, terms_.stride, open, size, sums.matrix);
    write_out(terms_.at(open, 0), terms_.stride, keys.size() - open, size,
              rows_of(to.result, keys).from(open, 0));
  }

  Side key_, value_;
  RowMajor terms_, grad_queries_;
  float lse_[kChunkColumns] = {}, dots_[kChunkColumns] = {};
};

}  // namespace shardwise::attention
