// Grouped matmul: each group is one product, and the products are cut into tasks for the threads.
//
// Only m and n are ever cut. Each sum is made by one thread, in an order that depends on its
// group's shape alone, so results repeat bit for bit on any number of threads.
#include <cmath>
#include <vector>

#include "gmm/streamed.h"
#include "gmm/tiled.h"
#ifdef SHARDWISE_AMX
#include "gmm/amx.h"
#endif

namespace shardwise {
namespace {

constexpr int64_t kShallowDepth = 128;
constexpr int64_t kLeastCutSide = 2 * kTileColumns;
constexpr double kLeastTaskCost = 1 << 19;  // Below this, waking a thread takes longer.
// Each piece packs its operands anew. Below this, that costs more than spare pieces gain in
// balance.
constexpr double kAmpleTaskCost = 1 << 28;

// In multiply-adds. Reading b and writing the output each cost about as much as 8 more.
double cost(const Product& p) { return (p.m + 8.0) * p.n * (p.k + 8.0); }

using Kernel = void (*)(const Product&);

struct Task {
  Kernel kernel;
  Product product;
};

template <class Words>
Kernel kernel_with(const Product& p) {
  const bool widens = Words::kPerWord == 1 && p.b.dtype != kFloat32;
  const int64_t most_dot_rows = widens ? kMostWideningDotRows : kMostDotRows;
  // These two read b in place, and only packing decodes it.
  if (!p.b.quantized) {
    if (p.b.transposed && (p.m <= most_dot_rows || p.n <= kMostDotColumns)) {
      return multiply_by_dots<Words>;
    }
    if (p.m <= kMostScaledRows) return multiply_by_scaling;
  }
  // Deep blocks reload the running sums least often. But weights whose lines run along n are read
  // faster in wide blocks, which matters more the fewer rows use them.
  if (p.a.transposed || p.b.transposed) return multiply_tiled<Words, kMostDepth>;
  if (p.m > 8 * kTileRows) return multiply_tiled<Words, kMostDepth / 2>;
  return multiply_tiled<Words, kShallowDepth>;
}

// Whatever decides the order of a sum is chosen here, before the product is cut.
Kernel kernel_for(const Product& p) {
  [[maybe_unused]] const bool is_bf16 = p.a.dtype == kBFloat16 && p.b.dtype == kBFloat16;
#ifdef SHARDWISE_AMX
  if (is_bf16 && amx::suits(p)) return amx::multiply;
#endif
#ifdef SHARDWISE_AVX512_BF16
  if (is_bf16) return kernel_with<PairWords>(p);
#endif
  return kernel_with<FloatWords>(p);
}

// A pass of its own over `out` would cost the low-rank term several times its arithmetic. So it is
// made a part at a time, and is still in the cache when the kernel adds it.
void run(const Task& task) {
  if (task.product.rank == 0) return task.kernel(task.product);
  for_parts(task.product, kMostRows, kTileRows, [&](Product p, const Product*) {
    float* const sums = static_cast<float*>(scratch(p.m * kStrideSums * sizeof(float), kOuter));
    const Matrix term = RowMajor{sums, kStrideSums}.matrix();
    multiply_tiled<FloatWords, kMostDepth>({p.left, p.right, p.addend, term, p.m, p.n, p.rank});
    p.addend = term;
    task.kernel(p);
  });
}

// Cuts the longer side, again and again, into this many pieces of equal cost. An odd piece left
// over would keep all threads but one waiting.
void cut(Kernel kernel, const Product& p, int64_t pieces, std::vector<Task>& tasks) {
  const int64_t some = pieces / 2;
  if (some == 0 || std::max(p.m, p.n) < kLeastCutSide) {
    tasks.push_back({kernel, p});
  } else if (p.m >= p.n) {
    const int64_t rows = round_up(p.m * some / pieces, kTileRows);
    cut(kernel, p.part(0, rows, 0, p.n), some, tasks);
    cut(kernel, p.part(rows, p.m - rows, 0, p.n), pieces - some, tasks);
  } else {
    const int64_t columns = round_up(p.n * some / pieces, kTileColumns);
    cut(kernel, p.part(0, p.m, 0, columns), some, tasks);
    cut(kernel, p.part(0, p.m, columns, p.n - columns), pieces - some, tasks);
  }
}

template <class ProductOf>
Status multiply_groups(int64_t groups, int64_t threads, const ProductOf& product_of) try {
  std::vector<Product> products;
  std::vector<Task> tasks;
  double total = 0;
  for (int64_t group = 0; group < groups; ++group) {
    const Product p = product_of(group);
    if (p.m == 0) continue;
    products.push_back(p);
    total += cost(p);
  }
  if (total < kLeastTaskCost) threads = 1;
  // Dearest first, and ever smaller pieces as the work runs out, so that threads finish together
  // and a hot group idles none of them.
  std::stable_sort(products.begin(), products.end(),
                   [](const Product& a, const Product& b) { return cost(a) > cost(b); });
  const double least = std::max(kLeastTaskCost, total / (16 * threads));
  for (const Product& p : products) {
    const int64_t shares = total >= 2 * threads * kAmpleTaskCost ? 2 * threads : threads;
    const double pieces = std::min(cost(p) / total * shares, cost(p) / least);
    cut(kernel_for(p), p, threads == 1 ? 1 : std::ceil(pieces), tasks);
    total -= cost(p);
  }
  return parallel_for(tasks.size(), threads, [&](int64_t i) { run(tasks[i]); });
} catch (const std::bad_alloc&) {
  return kOutOfMemory;
}

}  // namespace

// Any products that write to no operand of another. Threads share them as they would groups.
SHARDWISE_EXPORT Status shardwise_multiply(const Product* products, int64_t count,
                                           int64_t threads) {
  return multiply_groups(count, threads, [&](int64_t i) { return products[i]; });
}

// out[rows] = lhs[rows] rhs[g] + left[rows] right[g], for the rows bounds[g]..bounds[g + 1] of each
// group.
SHARDWISE_EXPORT Status shardwise_gmm(const Matrix* lhs, const Matrix* rhs, const Matrix* left,
                                      const Matrix* right, int64_t rank, const Matrix* out,
                                      const int64_t* bounds, int64_t groups, int64_t k, int64_t n,
                                      int64_t threads) {
  return multiply_groups(groups, threads, [&](int64_t g) {
    const int64_t m = bounds[groups];
    const Product all_rows = {*lhs, rhs->group(g), {}, *out, m, n, k, *left, right->group(g), rank};
    return all_rows.part(bounds[g], bounds[g + 1] - bounds[g], 0, n);
  });
}

// out[g] = lhs[:, rows] rhs[rows] + addend[g], where out[g] is k by n.
SHARDWISE_EXPORT Status shardwise_tgmm(const Matrix* lhs, const Matrix* rhs, const Matrix* addend,
                                       const Matrix* out, const int64_t* bounds, int64_t groups,
                                       int64_t k, int64_t n, int64_t threads) {
  return multiply_groups(groups, threads, [&](int64_t g) {
    const int64_t first = bounds[g], rows = bounds[g + 1] - first;
    return Product{
        lhs->from(0, first), rhs->from(first, 0), addend->group(g), out->group(g), k, n, rows};
  });
}

}  // namespace shardwise
