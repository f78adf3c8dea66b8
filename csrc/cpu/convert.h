// Whole vectors from and to the types that tensors are stored in.
#pragma once

#include "cpu/simd.h"

namespace voxloss::cpu::VOX_ISA {

// A vector's worth of stored logits, in the computing type.
template <class Stored>
VOX_INLINE Vec<RealFor<Stored>> load_widened(const Stored* from) {
  if constexpr (sizeof(Stored) > 2) {
    return load(from);
  } else {
#if defined(VOX_AVX512)
    const __m256i bits = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
    if constexpr (std::is_same_v<Stored, Float16>) return _mm512_maskz_cvtph_ps(0xffff, bits);
    return (Vec<float>)((Vec<uint32_t>)_mm512_maskz_cvtepu16_epi32(0xffff, bits) << 16);
#elif defined(VOX_AVX2)
    const __m128i bits = _mm_loadu_si128(reinterpret_cast<const __m128i*>(from));
    if constexpr (std::is_same_v<Stored, Float16>) return _mm256_cvtph_ps(bits);
    return (Vec<float>)((Vec<uint32_t>)_mm256_cvtepu16_epi32(bits) << 16);
#else
    float lanes[kLanes<float>];
    for (int i = 0; i < kLanes<float>; ++i) lanes[i] = widen(from[i]);
    return load(lanes);
#endif
  }
}

// The reverse: as many values as fill a vector once they are Stored.
template <class Stored>
VOX_INLINE Vec<int32_t> load_narrowed(const RealFor<Stored>* from) {
  if constexpr (sizeof(Stored) > 2) {
    return (Vec<int32_t>)load(from);
  } else {
#if defined(VOX_AVX512)
    if constexpr (std::is_same_v<Stored, Float16>) {
      const __m256i low = _mm512_maskz_cvtps_ph(0xffff, load(from), _MM_FROUND_TO_NEAREST_INT);
      const __m256i high =
          _mm512_maskz_cvtps_ph(0xffff, load(from + 16), _MM_FROUND_TO_NEAREST_INT);
      return (Vec<int32_t>)_mm512_maskz_inserti64x4(0xff, _mm512_castsi256_si512(low), high, 1);
    }
#elif defined(VOX_AVX2)
    if constexpr (std::is_same_v<Stored, Float16>) {
      const __m128i low = _mm256_cvtps_ph(load(from), _MM_FROUND_TO_NEAREST_INT);
      const __m128i high = _mm256_cvtps_ph(load(from + 8), _MM_FROUND_TO_NEAREST_INT);
      return (Vec<int32_t>)_mm256_set_m128i(high, low);
    } else {
      // As in narrow<BFloat16>, which compilers vectorise with twice the shuffles.
      __m256i halves[2];
      for (int k = 0; k < 2; ++k) {
        const Vec<float> value = load(from + 8 * k);
        const auto bits = (Vec<uint32_t>)value;
        const Vec<uint32_t> rounded = bits + 0x7fffu + (bits >> 16 & 1u);
        halves[k] = (__m256i)((rounded | (Vec<uint32_t>)(value != value)) >> 16);
      }
      return (Vec<int32_t>)_mm256_permute4x64_epi64(_mm256_packus_epi32(halves[0], halves[1]),
                                                    0xd8);
    }
#endif
    Stored lanes[2 * kLanes<float>];
    for (int i = 0; i < 2 * kLanes<float>; ++i) lanes[i] = narrow<Stored>(from[i]);
    Vec<int32_t> bits;
    memcpy(&bits, lanes, sizeof bits);
    return bits;
  }
}

// The low and high 32 bits of as many int64s as a vector has floats.
struct Halves {
  Ints<float> low, high;
};

template <int kFirst>
struct EveryOther {
  static constexpr int at(int lane) { return 2 * lane + kFirst; }
};

VOX_INLINE Halves load_halves(const int64_t* from) {
  const auto a = (Vec<float>)load(from), b = (Vec<float>)load(from + kLanes<int64_t>);
#if defined(VOX_AVX2)
  const auto in_order = [&](__m256 x) {
    return (Ints<float>)_mm256_permute4x64_pd((__m256d)x, 0xd8);
  };
  return {in_order(_mm256_shuffle_ps(a, b, 0x88)), in_order(_mm256_shuffle_ps(a, b, 0xdd))};
#else
  return {(Ints<float>)shuffle<EveryOther<0>>(a, b), (Ints<float>)shuffle<EveryOther<1>>(a, b)};
#endif
}

}  // namespace voxloss::cpu::VOX_ISA
