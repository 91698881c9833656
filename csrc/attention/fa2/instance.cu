// The FA2 kernels for one ELEMENT and HEAD_DIM, and the choice between their tiles.
#include "csrc/attention/dispatch.h"
#include "csrc/attention/fa2/kernel.cuh"

namespace llmkern::attention::fa2 {
namespace {

template <class Config>
bool fills_the_gpu(const Device& device, const Inputs& inputs, const Problem& problem) {
  const int64_t rows = inputs.q.numel() / problem.head_dim;
  return inputs.max_seqlen_q * problem.pack.value > Config::kRows / 2 &&
         rows / Config::kRows >= device.multiprocessors * Config::kBlocks &&
         blocks_that_fit(device.shared_bytes, Config::kSharedBytes) >= Config::kBlocks;
}

template <class Config>
void launch_tiles(Call& call, const Inputs& inputs, const Problem& problem) {
  const Schedule<Config::kRows> schedule(inputs, problem, call.device);
  call.launch<fa2_kernel<Config>>(
      {dim3(schedule.tiles()), dim3(Config::kWarps * kWarpSize), Config::kSharedBytes}, problem,
      schedule, NoExtras{});
}

}  // namespace

template <class Element, class Cache, int kHeadDim>
void launch(Call& call, const Inputs& inputs) {
  const Problem problem = inputs.prefill_problem();

  using Wide = Config<Element, Cache, kHeadDim, true>;
  using Narrow = Config<Element, Cache, kHeadDim, false>;
  static_assert(Narrow::kSharedBytes <= LLMKERN_SHARED_BYTES);
  if constexpr (Wide::kResidentBlocks == Wide::kBlocks) {
    if (fills_the_gpu<Wide>(call.device, inputs, problem)) {
      return launch_tiles<Wide>(call, inputs, problem);
    }
  }
  launch_tiles<Narrow>(call, inputs, problem);
}

const Instance<Backend::kFa2> kPlain(ELEMENT::kDtype, ELEMENT::kDtype, HEAD_DIM,
                                     launch<ELEMENT, ELEMENT, HEAD_DIM>);
#if (HEAD_DIM & (HEAD_DIM - 1)) == 0  // With an FP8 cache, heads are padded to a power of two.
const Instance<Backend::kFa2> kFp8(ELEMENT::kDtype, Float8E4M3::kDtype, HEAD_DIM,
                                   launch<ELEMENT, Float8E4M3, HEAD_DIM>);
#endif

}  // namespace llmkern::attention::fa2
