// For the kernels that only move rows and touch them on the way, at the speed of memory.
//
// Each has two forms. With a width of 8, a thread moves vectors of 8 features, in accesses of 16
// bytes. With a width of 1 it moves single features, and any view will do. Dtypes are run-time
// values, as the branches on them cost nothing beside the loads.
#pragma once

#include <initializer_list>

#include "csrc/attention/divisor.cuh"
#include "csrc/attention/views.cuh"
#include "llmkern/call.h"
#include "llmkern/ptx/math.cuh"
#include "llmkern/ptx/overlap.cuh"

namespace llmkern::attention {

inline constexpr int kRowThreads = 256;

template <int kWidth>
struct Vector {
  float x[kWidth];
};

// Whether a width of 8 can serve all of these. Absent tensors are no obstacle.
inline bool fit_vectors(std::initializer_list<Tensor> tensors) {
  for (const Tensor& tensor : tensors) {
    if (!tensor) continue;
    const int bytes = element_bytes(tensor.dtype);
    int64_t offsets = reinterpret_cast<intptr_t>(tensor.data);
    for (int dim = -tensor.ndim; dim < -1; ++dim) offsets |= broadcast_stride(tensor, dim) * bytes;
    if (offsets % (bytes == 1 ? 8 : 16) || tensor.size(-1) % 8 || tensor.stride(-1) != 1)
      return false;
  }
  return true;
}

struct Features {
  Rows rows;
  int64_t feature_stride;  // In bytes.
  Dtype dtype;

  static Features of(const Tensor& tensor) {
    return {Rows::of(tensor), tensor.stride(-1) * element_bytes(tensor.dtype), tensor.dtype};
  }

  __device__ __forceinline__ char* at(int batch, int token, int head, uint32_t feature) const {
    return rows.at(batch, token, head) + feature * feature_stride;
  }
};

template <class Element>
__device__ __forceinline__ Vector<8> unpack(uint4 words) {
  const float2 a = Element::unpack(words.x), b = Element::unpack(words.y);
  const float2 c = Element::unpack(words.z), d = Element::unpack(words.w);
  return {{a.x, a.y, b.x, b.y, c.x, c.y, d.x, d.y}};
}

template <class Element>
__device__ __forceinline__ uint4 pack(const Vector<8>& v) {
  return {Element::pack(v.x[0], v.x[1]), Element::pack(v.x[2], v.x[3]),
          Element::pack(v.x[4], v.x[5]), Element::pack(v.x[6], v.x[7])};
}

// Two vectors on their way from memory. Nothing waits for them until `arrive`, so that other loads
// can be in flight meanwhile. They may be written to afterwards.
template <int kWidth>
class LoadOfTwo {
 public:
  __device__ __forceinline__ LoadOfTwo(Dtype dtype, const char* first, const char* second)
      : dtype_(dtype), first_(first), second_(second) {
    if (kWidth == 1 || dtype == Dtype::kFloat32) return;
    x_ = *reinterpret_cast<const uint4*>(first);
    y_ = *reinterpret_cast<const uint4*>(second);
  }

  __device__ __forceinline__ void arrive(Vector<kWidth>& a, Vector<kWidth>& b) const {
    if constexpr (kWidth == 1) {
      a = {{load_float(first_, dtype_)}};
      b = {{load_float(second_, dtype_)}};
    } else if (dtype_ == Dtype::kFloat32) {
      const auto load = [](const char* address) {
        const float4 low = reinterpret_cast<const float4*>(address)[0];
        const float4 high = reinterpret_cast<const float4*>(address)[1];
        return Vector<8>{{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
      };
      a = load(first_);
      b = load(second_);
    } else if (dtype_ == Dtype::kFloat16) {
      a = unpack<Half>(x_), b = unpack<Half>(y_);
    } else {
      a = unpack<BFloat16>(x_), b = unpack<BFloat16>(y_);
    }
  }

 private:
  Dtype dtype_;
  const char *first_, *second_;
  uint4 x_ = {}, y_ = {};
};

// To fp16, bf16 or float32.
template <int kWidth>
__device__ __forceinline__ void store(Dtype dtype, char* address, const Vector<kWidth>& v) {
  if constexpr (kWidth == 1) {
    if (dtype == Dtype::kFloat32) {
      *reinterpret_cast<float*>(address) = v.x[0];
    } else {
      *reinterpret_cast<uint16_t*>(address) =
          dtype == Half::kDtype ? Half::pack(v.x[0], 0) : BFloat16::pack(v.x[0], 0);
    }
  } else if (dtype == Dtype::kFloat32) {
    reinterpret_cast<float4*>(address)[0] = {v.x[0], v.x[1], v.x[2], v.x[3]};
    reinterpret_cast<float4*>(address)[1] = {v.x[4], v.x[5], v.x[6], v.x[7]};
  } else {
    *reinterpret_cast<uint4*>(address) = dtype == Half::kDtype ? pack<Half>(v) : pack<BFloat16>(v);
  }
}

// Finite values saturate. An infinity becomes NaN, so that an overflow does not pass for 448.
template <int kWidth>
__device__ __forceinline__ void store_fp8(char* address, Vector<kWidth> v, Scale scale) {
#pragma unroll
  for (float& x : v.x) x = isfinite(x) ? scale.divide(x) : kNan;
  if constexpr (kWidth == 1) {
    *reinterpret_cast<uint8_t*>(address) = Float8E4M3::pack(v.x[0], 0, 0, 0);
  } else {
    *reinterpret_cast<uint2*>(address) = {Float8E4M3::pack(v.x[0], v.x[1], v.x[2], v.x[3]),
                                          Float8E4M3::pack(v.x[4], v.x[5], v.x[6], v.x[7])};
  }
}

// One thread for each of `items` in each row of a (batch, token, head) or (token, head) space.
class ItemGrid {
 public:
  struct Item {
    int batch, token, head, index;
  };

  ItemGrid(int64_t batch, int64_t tokens, int64_t heads, int64_t items)
      : blocks_(counted(ceil_div(batch * tokens * heads * items, kRowThreads), "blocks")),
        rows_(counted(batch * tokens, "tokens")),
        tokens_(tokens),
        per_token_(counted(heads * items * kRowThreads, "threads for 256 tokens") / kRowThreads),
        per_head_(items) {}

  Launch launch() const {
    Launch shape = {dim3(blocks_), dim3(kRowThreads)};
    shape.overlap_previous = true;
    return shape;
  }

  // Waits for the previous kernel. False for a thread past the last item. Taking kRowThreads tokens
  // at a time, which is `per_token_` blocks, keeps every index within 32 bits.
  __device__ __forceinline__ bool find(Item& item) const {
    const int local = per_token_.remainder(blockIdx.x) * kRowThreads + threadIdx.x;
    const int row = per_token_.quotient(blockIdx.x) * kRowThreads + per_token_.quotient(local);
    const int within = per_token_.remainder(local);
    item = {tokens_.quotient(row), tokens_.remainder(row), per_head_.quotient(within),
            per_head_.remainder(within)};
    wait_for_previous_kernel();
    let_next_kernel_start();
    return row < rows_;
  }

 private:
  int blocks_, rows_;
  Divisor tokens_, per_token_, per_head_;
};

}  // namespace llmkern::attention
