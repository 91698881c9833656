// Arithmetic by the instruction. The special-function unit's approximations flush subnormals.
#pragma once

#include <cuda_runtime.h>

#include <cstdint>

namespace llmkern {

inline constexpr float kInfinity = __builtin_huge_valf();
inline constexpr float kNan = __builtin_nanf("");
inline constexpr float kLog2E = 1.4426950408889634f;
inline constexpr float kLn2 = 0.6931471805599453f;

__device__ __forceinline__ float fast_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_log2(float x) {
  asm("lg2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

__device__ __forceinline__ float fast_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}

// Its relative error is at most 2^-11, which is fp16's own.
__device__ __forceinline__ float fast_tanh(float x) {
  asm("tanh.approx.f32 %0, %0;" : "+f"(x));
  return x;
}

// address + count * stride, in one instruction. ptxas would split a mad.wide into two or three.
__device__ __forceinline__ char* advance(char* address, uint32_t count, uint32_t stride) {
  asm("{ .reg .b32 low, high; mov.b64 {low, high}, %0;"
      "mad.lo.cc.u32 low, %1, %2, low; madc.hi.u32 high, %1, %2, high;"
      "mov.b64 %0, {low, high}; }"
      : "+l"(address)
      : "r"(count), "r"(stride));
  return address;
}

// Divides many values by one number, in a third of a division's instructions.
struct Scale {
  float value;
  float reciprocal = 1 / value;

  // The product is off by a bit or so, which would break ties the wrong way, so it is corrected by
  // its exact remainder. That is NaN unless the scale and the product are finite.
  __device__ __forceinline__ float divide_finite(float x) const {
    const float product = x * reciprocal;
    return fmaf(fmaf(product, value, -x), -reciprocal, product);
  }

  __device__ __forceinline__ float divide(float x) const {
    const float quotient = divide_finite(x);
    return isnan(quotient) ? x * reciprocal : quotient;
  }
};

}  // namespace llmkern
