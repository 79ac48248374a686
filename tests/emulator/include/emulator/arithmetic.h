// The arithmetic of CUDA C++ that the host's headers lack. Approximate functions are exact here.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>
#include <math.h>

#include <bit>
#include <cstdint>
#include <numbers>
#include <type_traits>

inline float __uint_as_float(unsigned x) { return std::bit_cast<float>(x); }
inline float __int_as_float(int x) { return std::bit_cast<float>(x); }
inline unsigned __float_as_uint(float x) { return std::bit_cast<unsigned>(x); }
inline int __float_as_int(float x) { return std::bit_cast<int>(x); }

inline int __popc(unsigned x) { return std::popcount(x); }
inline int __popcll(unsigned long long x) { return std::popcount(x); }
inline int __clz(unsigned x) { return std::countl_zero(x); }
inline int __clzll(unsigned long long x) { return std::countl_zero(x); }
inline int __ffs(unsigned x) { return __builtin_ffs(x); }
inline int __ffsll(unsigned long long x) { return __builtin_ffsll(x); }
inline unsigned __umulhi(unsigned a, unsigned b) { return uint64_t{a} * b >> 32; }
inline unsigned __funnelshift_l(unsigned low, unsigned high, unsigned by) {
  return (uint64_t{high} << 32 | low) << by % 32 >> 32;
}
inline unsigned __funnelshift_r(unsigned low, unsigned high, unsigned by) {
  return (uint64_t{high} << 32 | low) >> by % 32;
}

inline unsigned __brev(unsigned x) {
  unsigned reversed = 0;
  for (int i = 0; i < 32; ++i) reversed |= (x >> i & 1) << (31 - i);
  return reversed;
}

inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selectors) {
  const uint64_t bytes = uint64_t{high} << 32 | low;
  unsigned picked = 0;
  for (int i = 0; i < 4; ++i) picked |= (bytes >> 8 * (selectors >> 4 * i & 7) & 0xff) << 8 * i;
  return picked;
}

template <typename A, typename B, typename T = std::common_type_t<A, B>>
  requires std::is_arithmetic_v<T>
constexpr T min(A a, B b) {
  return T(a) < T(b) || b != b ? a : b;
}

template <typename A, typename B, typename T = std::common_type_t<A, B>>
  requires std::is_arithmetic_v<T>
constexpr T max(A a, B b) {
  return T(a) > T(b) || b != b ? a : b;
}

namespace emulator {

// The result of one operation, which the compiler may not fuse with the next.
inline float rounded(volatile float x) { return x; }

// Saturates, and takes NaN to zero.
inline int to_int(float whole) { return whole != whole ? 0 : fmin(fmax(whole, INT32_MIN), INT32_MAX); }

inline float rsqrt(float x) { return 1 / sqrt(double{x}); }
inline float sin_pi(float x) { return sin(std::numbers::pi * remainder(x, 2.)); }
inline float cos_pi(float x) { return cos(std::numbers::pi * remainder(x, 2.)); }
inline void sin_cos_pi(float x, float* sine, float* cosine) { *sine = sin_pi(x), *cosine = cos_pi(x); }

}  // namespace emulator

// Macros, because some releases of glibc declare these names.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __sincosf sincosf
#define __tanhf tanhf
#define rsqrtf emulator::rsqrt
#define sinpif emulator::sin_pi
#define cospif emulator::cos_pi
#define sincospif emulator::sin_cos_pi

inline float __fadd_rn(float a, float b) { return emulator::rounded(a + b); }
inline float __fsub_rn(float a, float b) { return emulator::rounded(a - b); }
inline float __fmul_rn(float a, float b) { return emulator::rounded(a * b); }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline float __fdiv_rn(float a, float b) { return a / b; }
inline float __fdividef(float a, float b) { return fabsf(b) > 0x1p126f ? a * 0.f : a / b; }
inline float __frcp_rn(float x) { return 1.f / x; }
inline float __fsqrt_rn(float x) { return sqrtf(x); }
inline float __frsqrt_rn(float x) { return emulator::rsqrt(x); }
inline float __saturatef(float x) { return fminf(fmaxf(x, 0.f), 1.f); }
inline float __int2float_rn(int x) { return x; }
inline float __uint2float_rn(unsigned x) { return x; }
inline int __float2int_rn(float x) { return emulator::to_int(rintf(x)); }
inline int __float2int_rz(float x) { return emulator::to_int(truncf(x)); }
inline int __float2int_rd(float x) { return emulator::to_int(floorf(x)); }
inline int __float2int_ru(float x) { return emulator::to_int(ceilf(x)); }

inline __half __hfma(__half a, __half b, __half c) { return __double2half(fma(float(a), float(b), double{float(c)})); }
inline __nv_bfloat16 __hfma(__nv_bfloat16 a, __nv_bfloat16 b, __nv_bfloat16 c) {
  return __double2bfloat16(fma(float(a), float(b), double{float(c)}));
}
inline __half2 __hfma2(__half2 a, __half2 b, __half2 c) { return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)}; }
inline __nv_bfloat162 __hfma2(__nv_bfloat162 a, __nv_bfloat162 b, __nv_bfloat162 c) {
  return {__hfma(a.x, b.x, c.x), __hfma(a.y, b.y, c.y)};
}
