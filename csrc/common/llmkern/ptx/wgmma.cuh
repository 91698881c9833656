// The tensor cores as a warpgroup sees them, on sm_90a.
//
// A product has 64 rows, of which warp w holds 16w to 16w + 15, laid out as in mma.cuh. It runs in
// the background, and owns its registers until it has been waited for:
//
//   pin(d); begin_products(); multiply_async(d, ...); commit_products();
//   wait_for_products<0>(); pin(d);
#pragma once

#include <cstdint>
#include <type_traits>

#include "llmkern/ptx/element.cuh"

namespace llmkern {

// An operand in shared memory, as TMA leaves it: rows of 32, 64 or 128 bytes, one after the other,
// swizzled over that width. Each run of 8 rows begins on a multiple of its size.
struct SharedMatrix {
  uint64_t descriptor;

  // How a descriptor holds an address.
  static __device__ __forceinline__ uint32_t encode(uint32_t address) {
    return (address & 0x3FFFF) / 16;
  }

  // `start` is an encoded address. An operand with more columns than a row holds goes on in further
  // panels, `panel_bytes` apart.
  template <int kRowBytes>
  static __device__ __forceinline__ SharedMatrix at(uint32_t start, uint32_t panel_bytes = 16) {
    static_assert(kRowBytes == 32 || kRowBytes == 64 || kRowBytes == 128);
    constexpr uint64_t kSwizzle = kRowBytes == 128 ? 1 : kRowBytes == 64 ? 2 : 3;
    constexpr uint64_t kEightRows = 8 * kRowBytes / 16;
    return {kSwizzle << 62 | kEightRows << 32 | (start + (panel_bytes / 16 << 16))};
  }
};

// Orders what this thread has done to registers before the products that follow.
__device__ __forceinline__ void begin_products() {
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

__device__ __forceinline__ void commit_products() {
  asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

// Waits for all but the newest kPending commits.
template <int kPending>
__device__ __forceinline__ void wait_for_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

// The compiler takes a product for finished once it is issued. This emits nothing, but keeps work
// on these registers from moving across a neighbouring wait or begin_products().
template <int kCount>
__device__ __forceinline__ void pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}
template <int kCount>
__device__ __forceinline__ void pin(uint4 (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    uint4& x = registers[i];
    asm volatile("" : "+r"(x.x), "+r"(x.y), "+r"(x.z), "+r"(x.w)::"memory");
  }
}

// The number of a product's columns.
template <int kCount>
struct Columns {};

// Inline PTX has to name every register. LLMKERN_N<columns> lists those of the result.
// clang-format off
#define LLMKERN_N16(F, S) F(0, 1, 2, 3, 4, 5, 6, 7)
#define LLMKERN_N32(F, S) LLMKERN_N16(F, S) S() F(8, 9, 10, 11, 12, 13, 14, 15)
#define LLMKERN_N48(F, S) LLMKERN_N32(F, S) S() F(16, 17, 18, 19, 20, 21, 22, 23)
#define LLMKERN_N64(F, S) LLMKERN_N48(F, S) S() F(24, 25, 26, 27, 28, 29, 30, 31)
#define LLMKERN_N80(F, S) LLMKERN_N64(F, S) S() F(32, 33, 34, 35, 36, 37, 38, 39)
#define LLMKERN_N96(F, S) LLMKERN_N80(F, S) S() F(40, 41, 42, 43, 44, 45, 46, 47)
#define LLMKERN_N112(F, S) LLMKERN_N96(F, S) S() F(48, 49, 50, 51, 52, 53, 54, 55)
#define LLMKERN_N128(F, S) LLMKERN_N112(F, S) S() F(56, 57, 58, 59, 60, 61, 62, 63)
#define LLMKERN_N144(F, S) LLMKERN_N128(F, S) S() F(64, 65, 66, 67, 68, 69, 70, 71)
#define LLMKERN_N160(F, S) LLMKERN_N144(F, S) S() F(72, 73, 74, 75, 76, 77, 78, 79)
#define LLMKERN_N176(F, S) LLMKERN_N160(F, S) S() F(80, 81, 82, 83, 84, 85, 86, 87)
#define LLMKERN_N192(F, S) LLMKERN_N176(F, S) S() F(88, 89, 90, 91, 92, 93, 94, 95)
#define LLMKERN_N208(F, S) LLMKERN_N192(F, S) S() F(96, 97, 98, 99, 100, 101, 102, 103)
#define LLMKERN_N224(F, S) LLMKERN_N208(F, S) S() F(104, 105, 106, 107, 108, 109, 110, 111)
#define LLMKERN_N240(F, S) LLMKERN_N224(F, S) S() F(112, 113, 114, 115, 116, 117, 118, 119)
#define LLMKERN_N256(F, S) LLMKERN_N240(F, S) S() F(120, 121, 122, 123, 124, 125, 126, 127)

#define LLMKERN_NAMES(i, j, k, l, m, n, o, p) \
  "%" #i ", %" #j ", %" #k ", %" #l ", %" #m ", %" #n ", %" #o ", %" #p
#define LLMKERN_VALUES(i, j, k, l, m, n, o, p) \
  "+f"(d[i]), "+f"(d[j]), "+f"(d[k]), "+f"(d[l]), "+f"(d[m]), "+f"(d[n]), "+f"(d[o]), "+f"(d[p])
#define LLMKERN_COMMA_TEXT() ", "
#define LLMKERN_COMMA() ,

#define LLMKERN_WGMMA_OF(type, n, operands, ...)                                     \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type       \
               " {" LLMKERN_N##n(LLMKERN_NAMES, LLMKERN_COMMA_TEXT) "}, " operands ";" \
               : LLMKERN_N##n(LLMKERN_VALUES, LLMKERN_COMMA) : __VA_ARGS__)
#define LLMKERN_WGMMA(...)                       \
  if constexpr (std::is_same_v<Element, Half>) { \
    LLMKERN_WGMMA_OF("f16", __VA_ARGS__);        \
  } else {                                       \
    LLMKERN_WGMMA_OF("bf16", __VA_ARGS__);       \
  }

// d (64 x n) = a (64 x 16) times the transpose of b (n x 16), plus d if kAdd.
#define LLMKERN_FROM_SHARED(n, i, j, k)                                                            \
  template <class Element, bool kAdd>                                                              \
  __device__ __forceinline__ void multiply_async(Columns<n>, float* d, SharedMatrix a,             \
                                                 SharedMatrix b) {                                 \
    LLMKERN_WGMMA(n, "%" #i ", %" #j ", %" #k ", 1, 1, 0, 0",                                      \
                  "l"(a.descriptor), "l"(b.descriptor), "n"(int{kAdd}))                            \
  }
LLMKERN_FROM_SHARED(64, 32, 33, 34)
LLMKERN_FROM_SHARED(80, 40, 41, 42)
LLMKERN_FROM_SHARED(112, 56, 57, 58)
LLMKERN_FROM_SHARED(128, 64, 65, 66)

// d (64 x n) += a (64 x 16) times b (16 x n).
#define LLMKERN_FROM_REGISTERS(n, i, j, k, l, m)                                                   \
  template <class Element>                                                                         \
  __device__ __forceinline__ void multiply_async(Columns<n>, float* d, uint4 a, SharedMatrix b) {  \
    LLMKERN_WGMMA(n, "{%" #i ", %" #j ", %" #k ", %" #l "}, %" #m ", 1, 1, 1, 1",                  \
                  "r"(a.x), "r"(a.y), "r"(a.z), "r"(a.w), "l"(b.descriptor))                       \
  }
LLMKERN_FROM_REGISTERS(16, 8, 9, 10, 11, 12)
LLMKERN_FROM_REGISTERS(32, 16, 17, 18, 19, 20)
LLMKERN_FROM_REGISTERS(64, 32, 33, 34, 35, 36)
LLMKERN_FROM_REGISTERS(128, 64, 65, 66, 67, 68)
LLMKERN_FROM_REGISTERS(192, 96, 97, 98, 99, 100)
LLMKERN_FROM_REGISTERS(256, 128, 129, 130, 131, 132)
// clang-format on

}  // namespace llmkern
