#include "runtime.h"

#include <sys/mman.h>
#include <unistd.h>

#include <cstdlib>
#include <cstring>
#include <memory>
#include <thread>
#include <vector>

#ifdef __x86_64__
#include <cpuid.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#endif

namespace shardwise {
namespace {

constexpr size_t kHugePage = size_t{2} << 20;

// GOMP_parallel, which GNU's, LLVM's and Intel's OpenMP libraries all export.
using OpenMpParallel = void (*)(void (*work)(void*), void*, unsigned threads, unsigned flags);
OpenMpParallel openmp_parallel = nullptr;
pid_t openmp_process = 0;

void run_on_new_threads(int threads, void (*work)(void*), void* context) {
  std::vector<std::thread> helpers;
  try {
    for (int i = 1; i < threads; ++i) helpers.emplace_back(work, context);
  } catch (const std::exception&) {
    // The threads that did start share all the tasks.
  }
  work(context);
  for (std::thread& helper : helpers) helper.join();
}

void advise_huge_pages([[maybe_unused]] void* data, [[maybe_unused]] size_t bytes) {
#ifdef MADV_HUGEPAGE
  const uintptr_t address = reinterpret_cast<uintptr_t>(data);
  const uintptr_t start = round_up(address, kHugePage);
  const uintptr_t stop = (address + bytes) / kHugePage * kHugePage;
  if (start < stop) madvise(reinterpret_cast<void*>(start), stop - start, MADV_HUGEPAGE);
#endif
}

// Linux lets a process use AMX only after it has asked.
[[maybe_unused]] bool request_amx() {
#ifdef SYS_arch_prctl
  constexpr long kRequestPermission = 0x1023, kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

}  // namespace

void run_on_threads(int threads, void (*work)(void*), void* context) {
  if (threads <= 1) return work(context);
  // A forked child inherits the pool's bookkeeping without its threads, and would wait for ever.
  if (openmp_parallel && getpid() == openmp_process) {
    return openmp_parallel(work, context, threads, 0);
  }
  run_on_new_threads(threads, work, context);
}

void* scratch(size_t bytes, Slot slot) {
  struct Free {
    void operator()(void* data) const { std::free(data); }
  };
  thread_local std::pair<std::unique_ptr<void, Free>, size_t> slots[2];
  auto& [buffer, capacity] = slots[slot];
  if (bytes > capacity) {
    // A huge page is contiguous in physical memory, so packed blocks spread evenly over the cache.
    const size_t rounded = round_up(bytes, kHugePage);
    void* data = nullptr;
    if (posix_memalign(&data, kHugePage, rounded) != 0) throw std::bad_alloc();
    advise_huge_pages(data, rounded);
    buffer.reset(data);
    capacity = rounded;
  }
  return buffer.get();
}

// Borrow torch's thread pool. A second pool would compete with its threads, which spin when idle.
SHARDWISE_EXPORT void shardwise_use_openmp(OpenMpParallel parallel) {
  openmp_parallel = parallel;
  openmp_process = getpid();
}

SHARDWISE_EXPORT void shardwise_advise_huge_pages(void* data, size_t bytes) {
  advise_huge_pages(data, bytes);
}

// Whether this CPU and its operating system can run an instruction set, or is a maker's.
// Ask the portable library.
SHARDWISE_EXPORT int shardwise_supports(const char* name) {
  const auto is = [name](const char* other) { return std::strcmp(name, other) == 0; };
#if defined(__x86_64__)
  unsigned a = 0, b = 0, c = 0, d = 0;
  const bool f16c = __get_cpuid(1, &a, &b, &c, &d) && (c & bit_F16C);
  const bool bf16 = __get_cpuid_count(7, 1, &a, &b, &c, &d) && (a & (1u << 5));
  constexpr unsigned kAmxBf16AndTile = 1u << 22 | 1u << 24;
  const bool amx = __get_cpuid_count(7, 0, &a, &b, &c, &d) && (~d & kAmxBf16AndTile) == 0;
  const bool avx2 = f16c && __builtin_cpu_supports("avx2") && __builtin_cpu_supports("fma");
  const bool avx512 = avx2 && __builtin_cpu_supports("avx512f") &&
                      __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512bw") &&
                      __builtin_cpu_supports("avx512vl");
  if (is("amd")) return __builtin_cpu_is("amd") != 0;
  if (is("avx2")) return avx2;
  if (is("avx512")) return avx512;
  if (is("avx512_bf16")) return avx512 && bf16;
  if (is("amx")) return avx512 && bf16 && amx && request_amx();
#elif defined(__aarch64__)
  if (is("neon")) return true;
#endif
  return is("portable");
}

}  // namespace shardwise
