// The AVX-512 and AMX intrinsics that csrc/ uses, in plain loops, so that their kernels can be
// tested on any CPU with AVX2. What would fault on the real hardware aborts.
#include <immintrin.h>

#include <cstdint>
#include <cstdlib>
#include <cstring>

#define EACH(i, count) for (int i = 0; i < (count); ++i)

namespace emulated {

using Words = uint32_t __attribute__((vector_size(64)));

template <class Result, class Lane>
Result by_lane(const Lane& lane) {
  Result result{};
  EACH(i, int(sizeof result / sizeof result[0])) result[i] = lane(i);
  return result;
}

inline uint16_t to_bf16(uint32_t bits) {
  if ((bits & 0x7fffffff) > 0x7f800000) return bits >> 16 | 0x40;
  if ((bits & 0x7f800000) == 0) bits &= 0x80000000;
  return (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

inline __m512 fma(__m512 a, __m512 b, __m512 c) {
  return by_lane<__m512>([&](int i) { return __builtin_fmaf(a[i], b[i], c[i]); });
}

inline __m512 add_pairs(__m512 sum, Words a, Words b) {
  sum = fma(__m512(a & 0xffff0000), __m512(b & 0xffff0000), sum);
  return fma(__m512(a << 16), __m512(b << 16), sum);
}

inline void store_bytes(void* to, uint64_t mask, __m512i v) {
  EACH(i, 64) if (mask >> i & 1) static_cast<uint8_t*>(to)[i] = __v64qu(v)[i];
}

inline void stream(void* to, __m512i v) {
  if (reinterpret_cast<uintptr_t>(to) % 64 != 0) std::abort();
  std::memcpy(to, &v, 64);
}

inline thread_local Words tiles[8][16];
inline thread_local bool tiles_are_shaped = false;

// Only eight tiles of 16 rows of 64 bytes are emulated.
inline void shape_tiles(const void* shapes) {
  uint8_t expected[64] = {1};
  EACH(tile, 8) expected[16 + 2 * tile] = 64, expected[48 + tile] = 16;
  if (std::memcmp(shapes, expected, 64) != 0) std::abort();
  std::memset(tiles, 0, sizeof tiles);
  tiles_are_shaped = true;
}

inline Words* tile(int number) {
  if (!tiles_are_shaped) std::abort();
  return tiles[number];
}

inline void multiply_tiles(Words* sums, const Words* a, const Words* b) {
  if (sums == a || sums == b || a == b) std::abort();
  EACH(m, 16) {
    __m512 even = {}, odd = {};
    EACH(k, 16) {
      const Words pair = Words{} + a[m][k];
      even = fma(__m512(pair << 16), __m512(b[k] << 16), even);
      odd = fma(__m512(pair & 0xffff0000), __m512(b[k] & 0xffff0000), odd);
    }
    sums[m] = Words(__m512(sums[m]) + (even + odd));
  }
}

}  // namespace emulated

// LANES(type, expression of the lane's number `_i`)
#define LANES(type, ...) emulated::by_lane<type>([&](int _i) { return __VA_ARGS__; })

#define _mm512_castps512_ps128(v) _mm512_extractf32x4_ps(v, 0)
#define _mm512_extractf32x4_ps(v, k) LANES(__m128, (v)[4 * (k) + _i])
#define _mm512_cvtepu16_epi32(v) __m512i(LANES(__v16su, __v16hu(v)[_i]))
#define _mm512_cvtepu8_epi32(v) __m512i(LANES(__v16su, __v16qu(v)[_i]))
#define _mm512_cvtneps_pbh(v) LANES(__v16hu, emulated::to_bf16(__v16su(v)[_i]))
#define _mm512_cvtepu8_epi64(v) LANES(__m512i, __v16qu(v)[_i])
#define _mm512_cvtne2ps_pbh(high, low) \
  LANES(__v32hu, emulated::to_bf16(__v16su(_i < 16 ? low : high)[_i % 16]))
#define _mm512_permutexvar_ps(index, v) LANES(__m512, (v)[__v16su(index)[_i] & 15])
#define _mm512_permutexvar_epi16(index, v) \
  __m512i(LANES(__v32hu, __v32hu(v)[__v32hu(index)[_i] & 31]))
#define _mm512_slli_epi64(v, count) ((v) << (count))
#define _mm512_cvtph_ps(v) LANES(__m512, _cvtsh_ss(__v16hu(v)[_i]))
#define _mm512_cvtps_ph(v, rounding) LANES(__v16hu, _cvtss_sh((v)[_i], rounding))
#define _mm512_fmadd_ps emulated::fma
#define _mm512_dpbf16_ps(sum, a, b) emulated::add_pairs(sum, emulated::Words(a), emulated::Words(b))
#define _mm512_max_ps(a, b) LANES(__m512, (a)[_i] > (b)[_i] ? (a)[_i] : (b)[_i])
#define _mm512_min_ps(a, b) LANES(__m512, (a)[_i] < (b)[_i] ? (a)[_i] : (b)[_i])
#define _mm512_mask_mov_ps(a, mask, b) LANES(__m512, (mask) >> _i & 1 ? (b)[_i] : (a)[_i])
#define _mm512_mask_storeu_epi8 emulated::store_bytes
#define _mm512_maskz_loadu_epi8(mask, from) \
  __m512i(LANES(__v64qu, (mask) >> _i & 1 ? ((const uint8_t*)(from))[_i] : 0))
#define _mm512_maskz_loadu_epi16(mask, from) \
  __m512i(LANES(__v32hu, (mask) >> _i & 1 ? ((const uint16_t*)(from))[_i] : 0))
#define _mm512_shuffle_f32x4(a, b, order) \
  LANES(__m512, (_i < 8 ? a : b)[((order) >> (_i / 4 * 2) & 3) * 4 + _i % 4])
#define _mm512_shuffle_ps(a, b, order) \
  LANES(__m512, (_i % 4 < 2 ? a : b)[_i / 4 * 4 + ((order) >> (_i % 4 * 2) & 3)])
#define _mm512_sqrt_ps(v) LANES(__m512, __builtin_sqrtf((v)[_i]))
#define _mm512_stream_si512 emulated::stream
#define _mm_cmpneq_epi8_mask(a, b) (~_mm_movemask_epi8(_mm_cmpeq_epi8(a, b)))

#define _tile_loadconfig emulated::shape_tiles
#define _tile_release() (emulated::tiles_are_shaped = false)
#define _tile_zero(t) std::memset(emulated::tile(t), 0, 1024)
#define _tile_loadd(t, from, stride) \
  EACH(_i, 16) std::memcpy(emulated::tile(t) + _i, (const char*)(from) + _i * (stride), 64)
#define _tile_stored(t, to, stride) \
  EACH(_i, 16) std::memcpy((char*)(to) + _i * (stride), emulated::tile(t) + _i, 64)
#define _tile_dpbf16ps(sums, a, b) \
  emulated::multiply_tiles(emulated::tile(sums), emulated::tile(a), emulated::tile(b))
