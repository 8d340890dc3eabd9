// The unit of work: some queries of one document, and the keys that they see.
//
// Scores are held transposed, a key to a row and a query to a column, so a softmax runs down a
// vector's lanes and never across them. The heads that share a key head lie side by side: column c
// of a document is head c % group of token c / group.
#pragma once

#include <utility>
#include <vector>

#include "../softmax/exponential.h"
#include "multiply.h"

namespace shardwise::attention {

// A chunk's operands and a block's scores stay in the second cache.
constexpr int64_t kChunkColumns = 256, kBlockKeys = 72;
static_assert(kChunkColumns % kTileColumns == 0 && kBlockKeys % kTileRows == 0);

// These two are in step with the structures in ops/attention/cpu.py.

struct Problem {
  const int32_t* bounds;
  int64_t documents, tokens, key_heads, group, key_size, value_size, window;
  double scale, cap;  // A cap of 0 is none.
};

// A tensor of [tokens, heads, size].
struct Heads {
  char* data;
  int64_t dtype, token_stride, head_stride;  // In bytes.

  Matrix of_head(int64_t head, int64_t first_token) const {
    return {data + first_token * token_stride + head * head_stride, dtype, 0, token_stride, 0, {}};
  }
};

struct Range {
  int64_t begin, end;

  int64_t size() const { return end - begin; }
};

struct Chunk {
  int64_t start;  // The document's first token. Keys are counted from it.
  int64_t key_head;
  Range columns;
  int64_t later;  // The place among the chunks of the one with the next columns, or -1.
};

// The keys that some of a document's columns see.
inline Range keys_seen(const Problem& p, Range columns) {
  return {std::max<int64_t>(columns.begin / p.group - p.window + 1, 0),
          (columns.end - 1) / p.group + 1};
}

// Those that see most keys come first, so that threads finish together. The cuts depend on the
// shapes alone.
inline std::vector<Chunk> chunks_of(const Problem& p) {
  std::vector<Chunk> chunks;
  for (int64_t document = 0; document < p.documents; ++document) {
    const int64_t start = p.bounds[document], length = p.bounds[document + 1] - start;
    for (int64_t column = 0; column < length * p.group; column += kChunkColumns) {
      const Range columns = {column, std::min(column + kChunkColumns, length * p.group)};
      for (int64_t head = 0; head < p.key_heads; ++head) {
        chunks.push_back({start, head, columns, -1});
      }
    }
  }
  std::stable_sort(chunks.begin(), chunks.end(),
                   [](const Chunk& a, const Chunk& b) { return a.columns.end > b.columns.end; });
  std::vector<int64_t> latest(p.documents * p.key_heads, -1);
  for (size_t i = 0; i < chunks.size(); ++i) {
    const int32_t* document = std::lower_bound(p.bounds, p.bounds + p.documents, chunks[i].start);
    int64_t& before = latest[(document - p.bounds) * p.key_heads + chunks[i].key_head];
    chunks[i].later = std::exchange(before, i);
  }
  return chunks;
}

// Hands out a thread's scratch memory. Rows are an odd number of cache lines apart, so that a
// column of them spreads over the cache.
class Workspace {
 public:
  // Calls lay_out(*this) twice: to measure, and then with memory.
  template <class LayOut>
  explicit Workspace(const LayOut& lay_out) {
    lay_out(*this);
    memory_ = static_cast<float*>(scratch(std::exchange(used_, 0) * sizeof(float)));
    lay_out(*this);
  }

  RowMajor take(int64_t rows, int64_t columns) {
    const int64_t stride = (ceil_div(columns, 16) | 1) * 16;
    const int64_t at = std::exchange(used_, used_ + rows * stride);
    return {memory_ ? memory_ + at : nullptr, stride};
  }

 private:
  float* memory_ = nullptr;
  int64_t used_ = 0;
};

// As many columns as one tile has, and the rows of a block that they see, in whole strips.
struct Panel {
  Range columns, rows;
  Range open;  // Rows that every one of the columns sees.
};

// Calls body(rows) for the panel's rows that are hidden from some of its columns.
template <class Body>
SHARDWISE_INLINE void for_edges(const Panel& panel, const Body& body) {
  body(Range{panel.rows.begin, std::min(panel.open.begin, panel.rows.end)});
  body(Range{std::max(panel.open.end, panel.rows.begin), panel.rows.end});
}

// What both passes do with a chunk.
class ChunkPass {
 protected:
  ChunkPass(const Problem& problem, const Chunk& chunk)
      : p_(problem), chunk_(chunk), count_(chunk.columns.size()) {
    int64_t token = chunk.columns.begin / p_.group, head = chunk.columns.begin % p_.group;
    for (int64_t c = 0; c < round_up(count_, kLanes); ++c) {
      positions_[c] = token;
      heads_[c] = chunk.key_head * p_.group + head;
      // The lanes past the last column repeat it.
      if (c + 1 < count_ && ++head == p_.group) head = 0, ++token;
    }
  }

  // A row for each column. It is valid until the next call.
  Matrix rows_of(const Heads& x) {
    for (int64_t c = 0; c < count_; ++c) {
      offsets_[c] = positions_[c] * x.token_stride + heads_[c] * x.head_stride;
    }
    return {x.data + chunk_.start * x.token_stride, x.dtype, 0, 1, 0, offsets_};
  }

  Matrix rows_of(const Heads& x, Range keys) const {
    return x.of_head(chunk_.key_head, chunk_.start + keys.begin);
  }

  // Where a column is in an array of [heads, tokens].
  int64_t place(int64_t c) const { return heads_[c] * p_.tokens + chunk_.start + positions_[c]; }

  // Both passes must round the scaled queries alike, or a large score would pass its row's `lse`.
  void read_queries(const Heads& q, RowMajor rows, RowMajor columns) {
    pack<FloatWords>({rows_of(q), count_, p_.key_size}, rows);
    scale(rows, count_, p_.key_size);
    transpose(rows, count_, p_.key_size, columns);
  }

  void scale(RowMajor x, int64_t rows, int64_t columns) const {
    const float factor = static_cast<float>(p_.scale);
    for (int64_t i = 0; i < rows; ++i) {
      for (int64_t j = 0; j < columns; j += kLanes) store(x.at(i, j), load(x.at(i, j)) * factor);
    }
  }

  static void transpose(RowMajor from, int64_t rows, int64_t columns, RowMajor to) {
    pack_transposed(Widened<float>{{from.matrix(), rows, columns}}, to);
  }

  void write(RowMajor columns, int64_t size, RowMajor spare_rows, const Heads& to) {
    transpose(columns, size, count_, spare_rows);
    write_out(spare_rows.data, spare_rows.stride, count_, size, rows_of(to));
  }

  // Calls body(keys) for each block that the chunk sees. Every chunk cuts a document alike.
  template <class Body>
  void for_blocks(const Body& body) const {
    const Range seen = keys_seen(p_, chunk_.columns);
    for (int64_t key = seen.begin / kBlockKeys * kBlockKeys; key < seen.end; key += kBlockKeys) {
      body(Range{key, std::min(key + kBlockKeys, seen.end)});
    }
  }

  Range after(Range keys) const {
    return {keys.end, std::min(keys.end + kBlockKeys, keys_seen(p_, chunk_.columns).end)};
  }

  // Fetches some keys' rows during one product for each of the panels.
  Prefetcher fetching(const Heads& x, Range keys, int64_t size) const {
    const int64_t tiles = ceil_div(count_, kTileColumns) * (std::min(size, kBlockKeys) / kTileRows);
    return {{rows_of(x, keys), keys.size(), size}, tiles};
  }

  // Calls body(panel, vectors) for each panel that sees some of the keys.
  template <class Body>
  SHARDWISE_INLINE void for_panels(Range keys, const Body& body) const {
    for (int64_t c = 0; c < count_; c += kTileColumns) {
      const Range columns = {c, std::min(c + kTileColumns, count_)};
      const int64_t first = positions_[c] - keys.begin;
      const int64_t last = positions_[columns.end - 1] - keys.begin;
      const int64_t earliest = std::max<int64_t>(first - p_.window + 1, 0);
      if (last < 0 || earliest >= keys.size()) continue;
      const Range rows = {earliest / kTileRows * kTileRows,
                          std::min(round_up(last + 1, kTileRows), keys.size())};
      const Panel panel = {columns, rows, {last - p_.window + 1, first + 1}};
      with_constant<kTileVectors>(ceil_div(columns.size(), kLanes),
                                  [&](auto vectors) { body(panel, vectors); });
    }
  }

  SHARDWISE_INLINE Ints sees(int64_t column, int64_t key) const {
    const Ints behind = read<Ints>(positions_ + column) - static_cast<int32_t>(key);
    return Bits(behind) < static_cast<uint32_t>(p_.window);
  }

  const Problem p_;
  const Chunk chunk_;
  const int64_t count_;
  int32_t positions_[kChunkColumns], heads_[kChunkColumns];
  int64_t offsets_[kChunkColumns];
};

}  // namespace shardwise::attention
