// Causal attention within packed documents. ops/attention/reference.py defines the results.
//
// Whatever the dtype, operands are widened as they are packed, and all arithmetic is fp32.

#include "attention/backward.h"
#include "attention/forward.h"

namespace shardwise::attention {

SHARDWISE_EXPORT Status shardwise_attention_forward(const Problem* problem, const Heads* q,
                                                    const Heads* k, const Heads* v,
                                                    const float* sink, const Heads* out, float* lse,
                                                    int64_t threads) try {
  const std::vector<Chunk> chunks = chunks_of(*problem);
  return parallel_for(chunks.size(), threads, [&](int64_t i) {
    Forward(*problem, chunks[i]).run(*q, *k, *v, sink, *out, lse);
  });
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

SHARDWISE_EXPORT Status shardwise_attention_backward(const Problem* problem, const Heads* grad,
                                                     const Heads* q, const Heads* k, const Heads* v,
                                                     const Heads* out, const float* lse,
                                                     const Heads* grad_q, const Heads* sums_k,
                                                     const Heads* grad_k, const Heads* sums_v,
                                                     const Heads* grad_v, int64_t threads) try {
  const std::vector<Chunk> chunks = chunks_of(*problem);
  Turns turns(chunks.size());
  return parallel_for(chunks.size(), threads, [&](int64_t i) {
    try {
      Backward(*problem, chunks[i])
          .run(*grad, *q, *k, *v, *out, lse, *grad_q, {*sums_k, *grad_k}, {*sums_v, *grad_v}, turns,
               i);
    } catch (const std::bad_alloc&) {
      turns.pass(i, problem->tokens);  // Or the next would wait for ever.
      throw;
    }
  });
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

}  // namespace shardwise::attention
