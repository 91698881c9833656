// apply_rotary_emb.
#include "csrc/attention/rows/rotation.cuh"
#include "llmkern/op.h"

namespace llmkern::attention {
namespace {

struct Rotary {
  Features x, out;
  Rotation rotation;
  int features;  // Those to write: in place, only the ones that turn.
  int64_t offset;
  const void* offsets;
  bool wide_offsets;  // int64, not int32.
  const int* cu_seqlens;
  int sequences, tokens, head_dim;

  __device__ __forceinline__ bool in_a_sequence(int token) const {
    return !cu_seqlens || (token >= __ldg(cu_seqlens) && token < __ldg(cu_seqlens + sequences));
  }

  // It is -1 for all tokens of a sequence that does not lie within x and within the tables.
  __device__ __forceinline__ int position(int sequence, int token) const {
    int begin = 0, end = tokens;
    if (cu_seqlens) {
      sequence = 0;
      for (int after = sequences; after - sequence > 1;) {
        const int middle = (sequence + after) / 2;
        if (__ldg(cu_seqlens + middle) <= token) {
          sequence = middle;
        } else {
          after = middle;
        }
      }
      begin = __ldg(cu_seqlens + sequence), end = __ldg(cu_seqlens + sequence + 1);
      if (begin < 0 || end > tokens) return -1;
    }
    const int64_t first = !offsets       ? offset
                          : wide_offsets ? __ldg(static_cast<const int64_t*>(offsets) + sequence)
                                         : __ldg(static_cast<const int*>(offsets) + sequence);
    return first < 0 || first > rotation.positions - (end - begin) ? -1 : first + token - begin;
  }
};

template <int kWidth>
__global__ void __launch_bounds__(kRowThreads)
    rotary_kernel(const __grid_constant__ Rotary rotary, const __grid_constant__ ItemGrid grid) {
  ItemGrid::Item item;
  if (!grid.find(item)) return;
  const Rotation& rotation = rotary.rotation;
  VectorPair<kWidth> pair(item.index, rotation.pairs, rotation.interleaved, rotary.features);
  const auto load = pair.load(rotary.x, item.batch, item.token, item.head);
  if (rotary.in_a_sequence(item.token)) {
    const int position = rotary.position(item.batch, item.token);
    rotation.turn(pair, load, item.index, position);
    if (position < 0 && item.index == 0) {  // In place, no thread holds the row's other features.
#pragma unroll 1
      for (int feature = rotary.features; feature < rotary.head_dim; ++feature) {
        char* address = rotary.out.at(item.batch, item.token, item.head, feature);
        store<1>(rotary.out.dtype, address, {{kNan}});
      }
    }
  } else {
    load.arrive(pair.a, pair.b);
  }
  pair.store(rotary.out, item.batch, item.token, item.head);
}

template <int kWidth>
void launch(Call& call, const Tensor& x, const Rotary& rotary) {
  const ItemGrid grid(x.ndim == 4 ? x.size(0) : 1, x.size(-3), x.size(-2),
                      VectorPair<kWidth>::per_row(rotary.features));
  call.launch<rotary_kernel<kWidth>>(grid.launch(), rotary, grid);
}

}  // namespace

// Without x, it turns `out` in place.
void rotary(Call& call, Tensor out, Tensor x, Tensor cos, Tensor sin, Tensor offsets,
            Tensor cu_seqlens, int64_t offset, bool interleaved, bool backwards) {
  const Rotary rotary = {Features::of(x ? x : out),
                         Features::of(out),
                         Rotation::of(cos, sin, interleaved, backwards),
                         static_cast<int>(x ? x.size(-1) : 2 * cos.size(1)),
                         offset,
                         offsets.data,
                         offsets.dtype == Dtype::kInt64,
                         cu_seqlens.as<int>(),
                         static_cast<int>(cu_seqlens.size(0) - 1),
                         counted(out.size(-3), "tokens"),
                         counted(out.size(-1), "features")};
  (fit_vectors({x, out, cos, sin}) ? launch<8> : launch<1>)(call, out, rotary);
}
LLMKERN_OP(rotary);

}  // namespace llmkern::attention
