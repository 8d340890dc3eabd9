// Readers that decode a quantized operand as it is packed. ops/quantized/encodings.py gives the
// meanings. Lines are padded to whole blocks, and no vector lies in two blocks.
#pragma once

#include "pack.h"

namespace shardwise {

// In step with SCALE_DTYPES in ops/quantized/encodings.py, whose others are numbered as DType.
constexpr int64_t kExponent = 3;

// The values of kLanes codes of 4 bits.
SHARDWISE_INLINE Vec look_up(const char* codes, const float* values) {
#if defined(SHARDWISE_AVX512)
  // Each byte goes to two lanes, and the permutation reads only a lane's low four bits.
  const __m512i bytes = _mm512_cvtepu8_epi64(_mm_cvtsi64_si128(read<int64_t>(codes)));
  return _mm512_permutexvar_ps(bytes | _mm512_slli_epi64(bytes, 28), load(values));
#else
  using Word = std::conditional_t<kLanes == 8, uint32_t, uint16_t>;
  const Bits index = (Bits{} + read<Word>(codes)) >> Bits(4 * lane_index());
#if defined(SHARDWISE_AVX2)
  return _mm256_blendv_ps(_mm256_permutevar8x32_ps(load(values), __m256i(index)),
                          _mm256_permutevar8x32_ps(load(values + 8), __m256i(index)),
                          Vec(index << 28));
#elif defined(SHARDWISE_NEON)
  const uint8x16x4_t table = vld1q_u8_x4(reinterpret_cast<const uint8_t*>(values));
  return Vec(vqtbl4q_u8(table, uint8x16_t((index & 15u) * 0x04040404u + 0x03020100u)));
#else
  return Vec{values[index[0] & 15], values[index[1] & 15], values[index[2] & 15], values[index[3]]};
#endif
#endif
}

SHARDWISE_INLINE Vec from_fp16(Halves bits) { return load(reinterpret_cast<const fp16*>(&bits)); }

// The values of kLanes E4M3 floats. With its bits in an fp16's places, one is 256 times too small.
SHARDWISE_INLINE Vec widen_e4m3(const char* codes) {
  using Bytes = int8_t __attribute__((vector_size(kLanes)));
  const Halves shifted = (__builtin_convertvector(read<Bytes>(codes), Halves) << 7) & 0xbfff;
  // Only NaN has every bit set, and adding one to it carries into the exponent's top bit.
  return from_fp16(shifted | (((shifted & 0x3fff) + 0x80) & 0x4000)) * 256.0f;
}

// A scale in every lane.

SHARDWISE_INLINE Vec spread(float scale) { return splat(scale); }

SHARDWISE_INLINE Vec spread(bf16 scale) { return Vec(Bits{} + (uint32_t{scale.bits} << 16)); }

SHARDWISE_INLINE Vec spread(fp16 scale) { return from_fp16(Halves{} + scale.bits); }

SHARDWISE_INLINE Vec spread(uint8_t exponent) {
  return Vec(Bits{} + std::max(uint32_t{exponent} << 23, 1u << 22));
}

// The elements of a block's lines, as floats that are not yet rounded.
template <int kBits, class Scale>
struct Decoded : Block {
  // A copy, so that no store to packed memory can seem to change it.
  const Quantized quantized = *matrix.quantized;

  SHARDWISE_INLINE Vec at(const char* line, int64_t element) const {
    const char* codes = line + element * kBits / 8;
    const int64_t block = (codes - quantized.codes) >> quantized.block_shift;
    const Vec values = kBits == 4 ? look_up(codes, quantized.values) : widen_e4m3(codes);
    return values * spread(read<Scale>(quantized.scales + block * sizeof(Scale)));
  }

  template <class Whole>
  SHARDWISE_INLINE Vec at(const char* line, int64_t element, Whole whole) const {
    if (whole) return at(line, element);
    if (element >= length) return Vec{};
    return lane_index() < static_cast<int32_t>(length - element) ? at(line, element) : Vec{};
  }
};

template <class Source>
struct DecodedFloats : Source {
  int64_t lines() const { return this->line_count; }
  int64_t words() const { return this->length; }
  int64_t whole_words() const { return this->length / kLanes * kLanes; }
  auto line(int64_t i) const {
    return [this, from = this->matrix.template line<const char>(i)](int64_t at, auto whole) {
      const Vec exact = this->at(from, at, whole);
      return with_dtype(this->matrix.dtype, [&](auto type) SHARDWISE_INLINE_LAMBDA {
        decltype(type) rounded[kLanes];
        store(rounded, exact);
        return load(rounded);
      });
    };
  }
};

#ifdef SHARDWISE_AVX512_BF16
template <class Source>
struct DecodedPairsAlong : Source {
  int64_t lines() const { return this->line_count; }
  int64_t words() const { return ceil_div(this->length, 2); }
  int64_t whole_words() const { return this->length / (2 * kLanes) * kLanes; }
  auto line(int64_t i) const {
    return [this, from = this->matrix.template line<const char>(i)](int64_t at, auto whole) {
      const Vec low = this->at(from, 2 * at, whole), high = this->at(from, 2 * at + kLanes, whole);
      return Vec(_mm512_cvtne2ps_pbh(high, low));
    };
  }
};

template <class Source>
struct DecodedPairsAcross : Source {
  int64_t lines() const { return ceil_div(this->line_count, 2); }
  int64_t words() const { return this->length; }
  int64_t whole_words() const { return this->length / kLanes * kLanes; }
  auto line(int64_t i) const {
    const bool paired = 2 * i + 1 < this->line_count;
    const char* even = this->matrix.template line<const char>(2 * i);
    const char* odd = this->matrix.template line<const char>(2 * i + paired);
    return [this, even, odd, paired](int64_t at, auto whole) {
      const Vec second = paired ? this->at(odd, at, whole) : Vec{};
      const __m512i halves = __m512i(_mm512_cvtne2ps_pbh(second, this->at(even, at, whole)));
      return Vec(_mm512_permutexvar_epi16(__m512i(lane_index() * 0x10001 + 0x100000), halves));
    };
  }
};
#endif

template <class Words, class Source>
void pack_decoded(const Block& block, const RowMajor& target) {
  if constexpr (Words::kPerWord == 1) {
    const DecodedFloats<Source> reader = {{block}};
    return block.matrix.transposed ? pack_transposed(reader, target) : pack_lines(reader, target);
  }
#ifdef SHARDWISE_AVX512_BF16
  if (block.matrix.transposed) return pack_transposed(DecodedPairsAlong<Source>{{block}}, target);
  pack_lines(DecodedPairsAcross<Source>{{block}}, target);
#endif
}

// Packs a block of b, which may be quantized.
template <class Words>
void pack_b(const Block& block, const RowMajor& target) {
  const Quantized* quantized = block.matrix.quantized;
  if (!quantized) return pack<Words, false>(block, target);
  const auto with_scale = [&](auto scale) {
    using Scale = decltype(scale);
    if (quantized->bits == 4) return pack_decoded<Words, Decoded<4, Scale>>(block, target);
    pack_decoded<Words, Decoded<8, Scale>>(block, target);
  };
  if (quantized->scale_dtype == kExponent) return with_scale(uint8_t{});
  with_dtype(quantized->scale_dtype, with_scale);
}

}  // namespace shardwise
