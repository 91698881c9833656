// The FA3 kernels for one ELEMENT and HEAD_DIM, and the choice between their tiles.
#include <numeric>

#include "csrc/attention/dispatch.h"
#include "csrc/fa3/kernel.cuh"

namespace llmkern::attention::fa3 {
namespace {

// A fixed order saves zeroing a counter. It is as good where tiles are alike, or too few to differ.
bool tiles_differ(const Problem& problem) {
  return problem.cu_seqlens_q || problem.cu_seqlens_k || problem.seqused_k ||
         problem.cache_leftpad || problem.block_mask.data || problem.window_left < kUnbounded ||
         problem.window_right < kUnbounded;
}

template <class Config>
void launch_tiles(Call& call, const Inputs& inputs, const Problem& problem) {
  static_assert(Shared<Config>::kBytes <= LLMKERN_SHARED_BYTES);
  const Schedule<Config::kRows> schedule(inputs, problem, call.device);
  const int blocks = std::min(schedule.tiles(), call.device.multiprocessors);
  const bool claim = schedule.tiles() > 2 * blocks && tiles_differ(problem);
  if (blocks == 0 || (claim && !call.reserve_scratch(sizeof(int)))) return;

  const int box_keys =
      problem.block_table ? std::gcd(problem.page_size.value, Config::kRunKeys) : Config::kRunKeys;
  const auto source = [&](const Tensor& tensor) {
    return KeySource::of(tensor, box_keys, Config::kHeadDim % kPanelFeatures, inputs.q.data);
  };
  int* claimed = claim ? static_cast<int*>(call.scratch) : nullptr;
  const Parameters<Config> parameters = {source(inputs.k), source(inputs.v), problem,
                                         schedule,         box_keys,         claimed};

  Launch shape = {dim3(blocks), dim3(Config::kThreads), Shared<Config>::kBytes};
  shape.overlap_previous = !claim;
  if (claim) call.zero(claimed, sizeof(int));
  call.launch<fa3_kernel<Config>>(shape, parameters);
}

// The time that the tiles of kRows rows take, up to a common factor. Rows past a sequence's end
// cost as much as real ones, and so do the multiprocessors that a last round leaves idle.
[[maybe_unused]] int64_t padded_rows(const Device& device, const Inputs& inputs, int tile_rows) {
  const int64_t rows = std::clamp<int64_t>(inputs.max_seqlen_q, 1, kUnbounded) * inputs.group();
  const int64_t columns = ceil_div(inputs.q.numel() / inputs.head_dim(), rows);
  return ceil_div(columns * ceil_div(rows, tile_rows), device.multiprocessors) * tile_rows;
}

}  // namespace

template <class Element, int kHeadDim>
void launch(Call& call, const Inputs& inputs) {
  const Problem problem = inputs.prefill_problem();
  if (inputs.block_mask)
    return launch_tiles<Config<Element, kHeadDim, 2, true>>(call, inputs, problem);

  using Narrow = Config<Element, kHeadDim, 2>;
  if constexpr (tile_for(kHeadDim, 3).head_dim != 0) {
    // A third consumer is taken to gain a tenth, so it may cost that much in padding.
    using Wide = Config<Element, kHeadDim, 3>;
    if (10 * padded_rows(call.device, inputs, Wide::kRows) <
        11 * padded_rows(call.device, inputs, Narrow::kRows)) {
      return launch_tiles<Wide>(call, inputs, problem);
    }
  }
  launch_tiles<Narrow>(call, inputs, problem);
}

const Instance<Backend::kFa3> kPlain(ELEMENT::kDtype, ELEMENT::kDtype, HEAD_DIM,
                                     launch<ELEMENT, HEAD_DIM>);

}  // namespace llmkern::attention::fa3
