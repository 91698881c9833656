// merge_attn_states: attention over two sets of keys, from the attention over each.
#include "csrc/attention/rows/features.cuh"
#include "llmkern/op.h"
#include "llmkern/ptx/math.cuh"

namespace llmkern::attention {
namespace {

struct State {
  Features output;
  Rows lse;

  static State of(const Tensor& output, const Tensor& lse) {
    return {Features::of(output), Rows::of_lse(lse)};
  }
};

template <int kWidth>
__global__ void __launch_bounds__(kRowThreads)
    merge_states_kernel(State merged, State prefix, State suffix, ItemGrid grid) {
  ItemGrid::Item item;
  if (!grid.find(item)) return;
  const auto features = [&](const State& state) {
    return state.output.at(item.batch, item.token, item.head, item.index * kWidth);
  };
  const auto lse = [&](const State& state) -> float& {
    return *reinterpret_cast<float*>(state.lse.at(item.batch, item.token, item.head));
  };
  float x = lse(prefix), y = lse(suffix);
  Vector<kWidth> a, b;
  LoadOfTwo<kWidth>(merged.output.dtype, features(prefix), features(suffix)).arrive(a, b);

  // flash-attn 2 marks a row without keys with +inf. Such a row's output may hold anything.
  const bool has_a = fabsf(x) != kInfinity, has_b = fabsf(y) != kInfinity;
  const float top = fmaxf(has_a ? x : -kInfinity, has_b ? y : -kInfinity);
  x = has_a ? fast_exp2((x - top) * kLog2E) : 0;
  y = has_b ? fast_exp2((y - top) * kLog2E) : 0;
  const float share = has_a || has_b ? fast_reciprocal(x + y) : 0;
#pragma unroll
  for (int i = 0; i < kWidth; ++i) {
    a.x[i] = (has_a ? a.x[i] * (x * share) : 0) + (has_b ? b.x[i] * (y * share) : 0);
  }
  store(merged.output.dtype, features(merged), a);
  if (item.index == 0) lse(merged) = top + fast_log2(x + y) * kLn2;
}

template <int kWidth>
void launch(Call& call, const Tensor& out, State merged, State prefix, State suffix) {
  const ItemGrid grid(out.ndim == 4 ? out.size(0) : 1, out.size(-3), out.size(-2),
                      out.size(-1) / kWidth);
  call.launch<merge_states_kernel<kWidth>>(grid.launch(), merged, prefix, suffix, grid);
}

}  // namespace

void merge_states(Call& call, Tensor out, Tensor lse, Tensor prefix, Tensor prefix_lse,
                  Tensor suffix, Tensor suffix_lse) {
  (fit_vectors({out, prefix, suffix}) ? launch<8> : launch<1>)(call, out, State::of(out, lse),
                                                               State::of(prefix, prefix_lse),
                                                               State::of(suffix, suffix_lse));
}
LLMKERN_OP(merge_states);

}  // namespace llmkern::attention
