// One vector of floats for every instruction set. The build defines which one this is.
//
// Vectors are the compiler's own, so + - * / work on them and on scalars beside them, a comparison
// gives a mask, `mask ? a : b` selects, and v[i] is a lane. Memory may be float, bf16 or fp16.
#pragma once

#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <limits>

#ifdef SHARDWISE_AMX
#define SHARDWISE_AVX512_BF16
#endif
#ifdef SHARDWISE_AVX512_BF16
#define SHARDWISE_AVX512
#endif

#if defined(SHARDWISE_AVX512) || defined(SHARDWISE_AVX2)
// GCC 12 warns about the deliberately undefined lanes in its own AVX-512 header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#elif defined(SHARDWISE_NEON)
#include <arm_neon.h>
#endif

#define SHARDWISE_INLINE inline __attribute__((always_inline))
#define SHARDWISE_INLINE_LAMBDA __attribute__((always_inline))
// Arrays of vectors stay in registers only if every loop over them is unrolled.
#define SHARDWISE_UNROLL _Pragma("GCC unroll 16")

namespace shardwise {

#if defined(SHARDWISE_AVX512)
constexpr int kLanes = 16;
#elif defined(SHARDWISE_AVX2)
constexpr int kLanes = 8;
#else
constexpr int kLanes = 4;
#endif

#if defined(SHARDWISE_AVX512) || defined(__aarch64__)
constexpr int kRegisters = 32;
#else
constexpr int kRegisters = 16;
#endif

using Quad = float __attribute__((vector_size(16)));
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));  // Also the type of a mask.
using Bits = uint32_t __attribute__((vector_size(4 * kLanes)));
using Halves = uint16_t __attribute__((vector_size(2 * kLanes)));

struct bf16 {
  uint16_t bits;
};
struct fp16 {
  uint16_t bits;
};

// In step with DTYPES in ops/native.py.
enum DType : int64_t { kFloat32 = 0, kBFloat16 = 1, kFloat16 = 2 };

// Calls body(T{}) with the element type that `dtype` names.
template <class Body>
SHARDWISE_INLINE auto with_dtype(int64_t dtype, const Body& body) {
  if (dtype == kBFloat16) return body(bf16{});
  if (dtype == kFloat16) return body(fp16{});
  return body(float{});
}

constexpr float kInfinity = std::numeric_limits<float>::infinity();

template <class To>
SHARDWISE_INLINE To read(const void* from) {
  To value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class From>
SHARDWISE_INLINE void write(void* to, From value) {
  std::memcpy(to, &value, sizeof value);
}

SHARDWISE_INLINE Vec splat(float value) { return value - Vec{}; }

// 0, 1, 2, ...
SHARDWISE_INLINE Ints lane_index() {
  static constexpr int32_t kIndex[] = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return read<Ints>(kIndex);
}

// a * b + c
SHARDWISE_INLINE Vec fma(Vec a, Vec b, Vec c) {
#if defined(SHARDWISE_AVX512)
  return _mm512_fmadd_ps(a, b, c);
#elif defined(SHARDWISE_AVX2)
  return _mm256_fmadd_ps(a, b, c);
#elif defined(SHARDWISE_NEON)
  return vfmaq_f32(c, a, b);
#else
  return a * b + c;
#endif
}

// If either is NaN, these give b. Beside a constant, GCC makes two instructions of the plain form.
#if defined(SHARDWISE_AVX512)
SHARDWISE_INLINE Vec max(Vec a, Vec b) { return _mm512_max_ps(a, b); }
SHARDWISE_INLINE Vec min(Vec a, Vec b) { return _mm512_min_ps(a, b); }
#elif defined(SHARDWISE_AVX2)
SHARDWISE_INLINE Vec max(Vec a, Vec b) { return _mm256_max_ps(a, b); }
SHARDWISE_INLINE Vec min(Vec a, Vec b) { return _mm256_min_ps(a, b); }
#else
SHARDWISE_INLINE Vec max(Vec a, Vec b) { return a > b ? a : b; }
SHARDWISE_INLINE Vec min(Vec a, Vec b) { return a < b ? a : b; }
#endif

SHARDWISE_INLINE Vec abs(Vec v) { return Vec(Bits(v) & 0x7fffffffu); }

SHARDWISE_INLINE Vec sqrt(Vec v) {
#if defined(SHARDWISE_AVX512)
  return _mm512_sqrt_ps(v);
#elif defined(SHARDWISE_AVX2)
  return _mm256_sqrt_ps(v);
#elif defined(SHARDWISE_NEON)
  return vsqrtq_f32(v);
#else
  for (int i = 0; i < kLanes; ++i) v[i] = __builtin_sqrtf(v[i]);
  return v;
#endif
}

// Fold the lanes into four, or into one, in a fixed order.

template <class Op>
SHARDWISE_INLINE Quad fold(Vec v, [[maybe_unused]] const Op& op) {
#if defined(SHARDWISE_AVX512)
  return op(op(Quad(_mm512_castps512_ps128(v)), Quad(_mm512_extractf32x4_ps(v, 2))),
            op(Quad(_mm512_extractf32x4_ps(v, 1)), Quad(_mm512_extractf32x4_ps(v, 3))));
#elif defined(SHARDWISE_AVX2)
  return op(Quad(_mm256_castps256_ps128(v)), Quad(_mm256_extractf128_ps(v, 1)));
#else
  return v;
#endif
}

template <class Op>
SHARDWISE_INLINE float reduce(Vec v, const Op& op) {
  const Quad quad = fold(v, op);
  return op(op(quad[0], quad[2]), op(quad[1], quad[3]));
}

SHARDWISE_INLINE float reduce_sum(Vec v) {
  return reduce(v, [](auto a, auto b) { return a + b; });
}

SHARDWISE_INLINE float reduce_max(Vec v) {
  return reduce(v, [](auto a, auto b) { return a > b ? a : b; });
}

// Loads widen to float. No pointer needs more than its element's alignment.

SHARDWISE_INLINE Bits widen(Halves halves) {
#if defined(SHARDWISE_AVX512)
  return Bits(_mm512_cvtepu16_epi32(__m256i(halves)));
#elif defined(SHARDWISE_AVX2)
  return Bits(_mm256_cvtepu16_epi32(__m128i(halves)));
#else
  return __builtin_convertvector(halves, Bits);
#endif
}

SHARDWISE_INLINE Halves narrow(Bits bits) {
#if defined(SHARDWISE_AVX2)
  const __m256i both = __m256i(bits);
  return Halves(_mm_packus_epi32(_mm256_castsi256_si128(both), _mm256_extracti128_si256(both, 1)));
#else
  return __builtin_convertvector(bits, Halves);
#endif
}

SHARDWISE_INLINE Vec load(const float* from) { return read<Vec>(from); }

SHARDWISE_INLINE Vec load(const bf16* from) { return Vec(widen(read<Halves>(from)) << 16); }

SHARDWISE_INLINE Vec load(const fp16* from) {
#if defined(SHARDWISE_AVX512)
  return _mm512_cvtph_ps(read<__m256i>(from));
#elif defined(SHARDWISE_AVX2)
  return _mm256_cvtph_ps(read<__m128i>(from));
#elif defined(SHARDWISE_NEON)
  return vcvt_f32_f16(read<float16x4_t>(from));
#else
  const Bits half = widen(read<Halves>(from)), magnitude = half & 0x7fffu;
  const Bits normal = (magnitude << 13) + ((127u - 15u) << 23);
  const Bits subnormal = Bits(__builtin_convertvector(Ints(magnitude), Vec) * 0x1p-24f);
  const Bits finite = magnitude < 0x400u ? subnormal : normal;
  return Vec((magnitude < 0x7c00u ? finite : normal | 0x7f800000u) | ((half & 0x8000u) << 16));
#endif
}

// Bytes as the numbers 0..255: for masks.
SHARDWISE_INLINE Vec load(const uint8_t* from) {
#if defined(SHARDWISE_AVX512)
  const Ints ints = Ints(_mm512_cvtepu8_epi32(read<__m128i>(from)));
#elif defined(SHARDWISE_AVX2)
  const Ints ints = Ints(_mm256_cvtepu8_epi32(_mm_cvtsi64_si128(read<int64_t>(from))));
#else
  const Ints ints = {from[0], from[1], from[2], from[3]};
#endif
  return __builtin_convertvector(ints, Vec);
}

// Stores round to nearest, ties to even.

SHARDWISE_INLINE void store(float* to, Vec v) { write(to, v); }

SHARDWISE_INLINE void store(bf16* to, Vec v) {
#if defined(SHARDWISE_AVX512_BF16)
  write(to, _mm512_cvtneps_pbh(v));
#else
  const Bits bits = Bits(v), rounded = (bits + 0x7fffu + ((bits >> 16) & 1u)) >> 16;
  write(to, narrow(v == v ? rounded : Bits{} + 0x7fc0u));
#endif
}

SHARDWISE_INLINE void store(fp16* to, Vec v) {
#if defined(SHARDWISE_AVX512)
  write(to, _mm512_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(SHARDWISE_AVX2)
  write(to, _mm256_cvtps_ph(v, _MM_FROUND_TO_NEAREST_INT));
#elif defined(SHARDWISE_NEON)
  write(to, vcvt_f16_f32(v));
#else
  const Vec size = abs(v);
  const Bits bits = Bits(size);
  const Bits normal = (bits - ((127u - 15u) << 23) + 0xfffu + ((bits >> 13) & 1u)) >> 13;
  // Beside 0.5 a float's last bit is worth 2^-24, as a subnormal half's is, so the sum rounds it.
  const Bits subnormal = Bits(size + 0.5f) - Bits(splat(0.5f));
  const Bits special = v == v ? Bits{} + 0x7c00u : Bits{} + 0x7e00u;
  const Bits half = size < 0x1p-14f ? subnormal : size < 65536.0f ? normal : special;
  write(to, narrow(half | ((Bits(v) >> 16) & 0x8000u)));
#endif
}

// The first `count` lanes, or all if there are fewer. No other memory is touched.

template <class T>
SHARDWISE_INLINE Vec load(const T* from, int64_t count, float fill = 0) {
  if (count >= kLanes) return load(from);
  T lanes[kLanes] = {};
#if defined(SHARDWISE_AVX512)
  const uint64_t bytes = count > 0 ? (uint64_t{1} << (count * sizeof(T))) - 1 : 0;
  const __m512i some = _mm512_maskz_loadu_epi8(bytes, from);
  std::memcpy(lanes, &some, sizeof lanes);
#else
  for (int64_t i = 0; i < count; ++i) lanes[i] = from[i];
#endif
  return lane_index() < static_cast<int32_t>(count) ? load(lanes) : splat(fill);
}

template <class T>
SHARDWISE_INLINE void store(T* to, Vec v, int64_t count) {
  if (count >= kLanes) return store(to, v);
  T lanes[kLanes];
  store(lanes, v);
#if defined(SHARDWISE_AVX512)
  const uint64_t bytes = count > 0 ? (uint64_t{1} << (count * sizeof(T))) - 1 : 0;
  __m512i some = {};
  std::memcpy(&some, lanes, sizeof lanes);
  _mm512_mask_storeu_epi8(to, bytes, some);
#else
  for (int64_t i = 0; i < count; ++i) to[i] = lanes[i];
#endif
}

SHARDWISE_INLINE float to_float(float value) { return value; }

template <class T>
SHARDWISE_INLINE float to_float(T value) {
  const T lanes[kLanes] = {value};
  return load(lanes)[0];
}

// x as n ln 2 + r, for x from -86.5 to 89.
struct Reduced {
  Vec half_power;  // 2^(n-1): 2^n itself overflows before e^x does.
  Vec r, series;   // 2 e^r is 2 + r * series.

  SHARDWISE_INLINE explicit Reduced(Vec x) {
    // Adding kRounder leaves n in the low bits; ln 2 comes in two parts.
    constexpr float kRounder = 0x1.8p23f;
    const Vec shifted = fma(x, splat(1.44269504f), splat(kRounder)), n = shifted - kRounder;
    half_power = Vec((Bits(shifted) + 126u) << 23);
    r = fma(n, splat(2.12194440e-4f), fma(n, splat(-0.693359375f), x));
    series = splat(2.0f / 5040);
    for (float term : {2.0f / 720, 2.0f / 120, 2.0f / 24, 2.0f / 6, 1.0f, 2.0f}) {
      series = fma(series, r, splat(term));
    }
  }
};

// e^x within two units in the last place. Exactly 0 below -86.5, exactly 1 at 0, and NaN for NaN.
SHARDWISE_INLINE Vec exp(Vec x) {
  constexpr float kLowest = -86.5f;
  const Reduced e(min(splat(89.0f), max(splat(kLowest), x)));
  return x < kLowest ? Vec{} : fma(e.series, e.r, splat(2.0f)) * e.half_power;
}

// From e^(-2|x|) - 1, so that it is as precise near 0, where a soft cap multiplies its error.
SHARDWISE_INLINE Vec tanh(Vec x) {
  const Reduced e(max(splat(-40.0f), -2.0f * abs(x)));
  const Vec less_one = fma(e.series * e.r, e.half_power, 2.0f * e.half_power - 1.0f);
  return Vec(Bits(abs(less_one / (2.0f + less_one))) | (Bits(x) & 0x80000000u));
}

}  // namespace shardwise
