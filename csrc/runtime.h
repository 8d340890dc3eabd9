// What every kernel needs around its arithmetic: the C ABI, threads and scratch memory.
#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <new>

#define SHARDWISE_EXPORT extern "C" __attribute__((visibility("default")))

namespace shardwise {

// What every exported kernel returns.
enum Status : int { kOk = 0, kOutOfMemory = 1 };

constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }
constexpr int64_t round_up(int64_t a, int64_t b) { return ceil_div(a, b) * b; }

// Calls work(context) once on each of at most `threads` threads, and waits for them all.
void run_on_threads(int threads, void (*work)(void*), void* context);

enum Slot { kInner, kOuter };

// At least `bytes` bytes for this thread alone, aligned to a cache line. They are valid until its
// next call for that slot, so what must outlast a kernel's own scratch takes the outer one.
void* scratch(size_t bytes, Slot slot = kInner);

// Calls body(task) for every task in 0..tasks-1. Threads take the next task as they finish one,
// so a result must not depend on which thread computes it.
template <class Body>
Status parallel_for(int64_t tasks, int64_t threads, const Body& body) {
  std::atomic<int64_t> next{0};
  std::atomic<Status> status{kOk};
  auto work = [&] {
    try {
      for (int64_t task; (task = next.fetch_add(1, std::memory_order_relaxed)) < tasks;) body(task);
    } catch (const std::bad_alloc&) {
      status = kOutOfMemory;
    }
  };
  run_on_threads(
      static_cast<int>(tasks < threads ? tasks : threads),
      [](void* context) { (*static_cast<decltype(work)*>(context))(); }, &work);
  return status;
}

}  // namespace shardwise
