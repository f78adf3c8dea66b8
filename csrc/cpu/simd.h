// Vectors of the current instruction set, as compiler extensions. Intrinsics appear only where the
// extensions cannot say a thing, each beside a portable twin.
#pragma once

#include "core/math.h"

namespace voxloss::cpu::VOX_ISA {

inline constexpr int kVectorBytes = VOX_VECTOR_BYTES;

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));
};

template <class Real>
inline constexpr int kLanes = kVectorBytes / sizeof(Real);

template <class Real>
using Vec = typename VectorOf<Real, kLanes<Real>>::Type;

template <class Real>
using IntFor = std::conditional_t<sizeof(Real) == 4, int32_t, int64_t>;

// Integers in the lanes of Vec<Real>: label codes, and the results of comparisons.
template <class Real>
using Ints = Vec<IntFor<Real>>;

template <class Real>
VOX_INLINE Vec<Real> splat(Real x) {
  return x - Vec<Real>{};
}

template <class Real>
VOX_INLINE Vec<Real> load(const Real* from) {
  typedef Real Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(Real))));
  return *reinterpret_cast<const Unaligned*>(from);
}

// Through a vector type rather than memcpy, which the compiler must assume overwrites anything.
template <class Real>
VOX_INLINE void store(Real* to, Vec<Real> value) {
  typedef Real Unaligned __attribute__((vector_size(kVectorBytes), aligned(sizeof(Real))));
  *reinterpret_cast<Unaligned*>(to) = value;
}

template <class Real>
VOX_INLINE Ints<Real> load_codes(const int32_t* from) {
  typename VectorOf<int32_t, kLanes<Real>>::Type codes;
  memcpy(&codes, from, sizeof codes);
  return __builtin_convertvector(codes, Ints<Real>);
}

template <class Real>
VOX_INLINE void store_codes(int32_t* to, Ints<Real> value) {
  const auto codes = __builtin_convertvector(value, typename VectorOf<int32_t, kLanes<Real>>::Type);
  memcpy(to, &codes, sizeof codes);
}

// A store that bypasses the caches, and so saves reading the line first. `to` must be aligned.
template <class V>
VOX_INLINE void stream(void* to, V value) {
  static_assert(sizeof(V) == kVectorBytes);
#if defined(VOX_AVX512)
  _mm512_stream_si512(static_cast<__m512i*>(to), (__m512i)value);
#elif defined(VOX_AVX2)
  _mm256_stream_si256(static_cast<__m256i*>(to), (__m256i)value);
#elif defined(__x86_64__) && VOX_VECTOR_BYTES == 16
  _mm_stream_si128(static_cast<__m128i*>(to), (__m128i)value);
#else
  memcpy(__builtin_assume_aligned(to, kVectorBytes), &value, kVectorBytes);
#endif
}

// Orders streamed stores before whatever tells other threads that the work is done.
VOX_INLINE void finish_streaming() {
#if defined(__x86_64__)
  _mm_sfence();
#endif
}

template <class Mask>
VOX_INLINE bool any_lane(Mask mask) {
#if defined(VOX_AVX512)
  return _mm512_test_epi32_mask((__m512i)mask, (__m512i)mask) != 0;
#elif defined(VOX_AVX2)
  return _mm256_movemask_ps((__m256)mask) != 0;
#else
  const auto words = (Vec<uint64_t>)mask;
  uint64_t bits = 0;
  for (int i = 0; i < kLanes<uint64_t>; ++i) bits |= words[i];
  return bits != 0;
#endif
}

// The larger of two vectors, and `b` where either is NaN.
template <class V>
VOX_INLINE V larger(V a, V b) {
#if defined(VOX_AVX512)
  if constexpr (sizeof(a[0]) == 4) return _mm512_maskz_max_ps(0xffff, a, b);
#elif defined(VOX_AVX2)
  if constexpr (sizeof(a[0]) == 4) return _mm256_max_ps(a, b);
#elif defined(__x86_64__) && VOX_VECTOR_BYTES == 16
  if constexpr (sizeof(a[0]) == 4) return _mm_max_ps(a, b);
#endif
  return a > b ? a : b;
}

// In double, pairwise.
template <class V>
VOX_INLINE double sum_lanes(V value) {
  constexpr int kCount = sizeof(V) / sizeof(value[0]);
  constexpr int kDoubles = kLanes<double>;
  Vec<double> sums;
  for (int i = 0; i < kDoubles; ++i) sums[i] = value[i];
  if constexpr (kCount > kDoubles) {
    Vec<double> upper;
    for (int i = 0; i < kDoubles; ++i) upper[i] = value[kDoubles + i];
    sums += upper;
  }
  double pair[2] = {sums[0], sums[1]};
  for (int i = 2; i < kDoubles; ++i) pair[i & 1] += sums[i];
  return pair[0] + pair[1];
}

// A value for each class, looked up by label code. It must be readable from index kBadLabel to
// a whole vector past index 0. What a negative code yields is unspecified.
template <class Real>
VOX_INLINE Vec<Real> look_up(const Real* table, [[maybe_unused]] int classes,
                             const int32_t* codes) {
#if defined(VOX_AVX512)
  if constexpr (sizeof(Real) == 4) {
    const auto index = (__m512i)load(codes);
    if (classes <= 16) return _mm512_maskz_permutexvar_ps(0xffff, index, load(table));
  }
#elif defined(VOX_AVX2)
  if constexpr (sizeof(Real) == 4) {
    const Ints<float> index = load(codes);
    const Vec<float> low = _mm256_permutevar8x32_ps(load(table), (__m256i)index);
    if (classes <= 8) return low;
    if (classes <= 16) {
      return index < 8 ? low
                       : (Vec<float>)_mm256_permutevar8x32_ps(load(table + 8), (__m256i)index);
    }
  }
#endif
  Vec<Real> values;
  for (int lane = 0; lane < kLanes<Real>; ++lane) values[lane] = table[codes[lane]];
  return values;
}

// Lane i of the result is lane Pattern::at(i) of a and b laid end to end.
template <class Pattern, int... kLane>
VOX_INLINE Vec<float> shuffle(Vec<float> a, Vec<float> b, std::integer_sequence<int, kLane...>) {
#ifdef __clang__
  return __builtin_shufflevector(a, b, Pattern::at(kLane)...);
#else
  return __builtin_shuffle(a, b, Ints<float>{std::integral_constant<int, Pattern::at(kLane)>()...});
#endif
}

template <class Pattern>
VOX_INLINE Vec<float> shuffle(Vec<float> a, Vec<float> b) {
  return shuffle<Pattern>(a, b, std::make_integer_sequence<int, kLanes<float>>{});
}

// A vector's groups of four floats, from or to places `stride` floats apart.
VOX_INLINE Vec<float> load_quads(const float* from, int64_t stride) {
#if defined(VOX_AVX512)
  __m512 quads = _mm512_maskz_broadcast_f32x4(0xffff, _mm_loadu_ps(from));
  quads = _mm512_mask_broadcast_f32x4(quads, 0x00f0, _mm_loadu_ps(from + stride));
  quads = _mm512_mask_broadcast_f32x4(quads, 0x0f00, _mm_loadu_ps(from + 2 * stride));
  return _mm512_mask_broadcast_f32x4(quads, 0xf000, _mm_loadu_ps(from + 3 * stride));
#elif defined(VOX_AVX2)
  const __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(from));
  return _mm256_insertf128_ps(low, _mm_loadu_ps(from + stride), 1);
#else
  Vec<float> quads;
  for (int i = 0; i < kLanes<float>; ++i) quads[i] = from[i / 4 * stride + i % 4];
  return quads;
#endif
}

VOX_INLINE void store_quads(float* to, int64_t stride, Vec<float> quads) {
  typedef float Quad __attribute__((vector_size(16), aligned(4)));
  for (int i = 0; i < kLanes<float>; i += 4) {
    *reinterpret_cast<Quad*>(to + i / 4 * stride) =
        Quad{quads[i], quads[i + 1], quads[i + 2], quads[i + 3]};
  }
}

}  // namespace voxloss::cpu::VOX_ISA
