#pragma once

// Everything shared between back ends is forced inline. Beyond speed, that leaves the linker no
// out-of-line copy, compiled for one instruction set, to hand to another.
#ifdef __CUDACC__
#define VOX_INLINE __host__ __device__ __forceinline__
#elif defined(_MSC_VER) && !defined(__clang__)
#define VOX_INLINE __forceinline
#else
#define VOX_INLINE inline __attribute__((always_inline))
#endif

// After a lambda's parameters, for the body of an inner loop.
#define VOX_INLINE_LAMBDA __attribute__((always_inline))

namespace voxloss {

template <class Int>
VOX_INLINE constexpr Int ceil_div(Int a, Int b) {
  return (a + b - 1) / b;
}

template <class Int>
VOX_INLINE constexpr Int round_up(Int a, Int multiple) {
  return ceil_div(a, multiple) * multiple;
}

template <class T>
VOX_INLINE constexpr T least(T a, T b) {
  return a < b ? a : b;
}

template <class T>
VOX_INLINE constexpr T greatest(T a, T b) {
  return a > b ? a : b;
}

template <class Real>
inline constexpr Real kInfinity = static_cast<Real>(__builtin_huge_val());

template <class Real>
inline constexpr Real kNaN = static_cast<Real>(__builtin_nan(""));

}  // namespace voxloss
