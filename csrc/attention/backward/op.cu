// The backward op: how a pass is divided among blocks, its scratch memory and its launches.
#include "csrc/attention/backward/rows.cuh"
#include "csrc/attention/dispatch.h"

namespace llmkern::attention::backward {
namespace {

// Each copy of dQ is twice as large as q.
constexpr int kMostCopies = 32;

int splits_for(const Device& device, const Inputs& inputs, const Pass& pass, int tile_keys,
               bool deterministic) {
  const Problem& problem = pass.problem;
  const int64_t longest = std::min<int64_t>(inputs.max_seqlen_k, problem.capacity);
  const int64_t two_waves = 2 * device.multiprocessors;
  int64_t most = std::min<int64_t>(two_waves / std::max(pass.columns, 1), kMostCopies);
  if (!deterministic) {
    // One long sequence among many short ones must not give each of those a host of empty blocks.
    const int64_t mean = problem.capacity / (problem.cu_seqlens_k ? std::max(problem.batch, 1) : 1);
    most = std::max(4 * ceil_div(mean, tile_keys), ceil_div(2 * two_waves, problem.heads));
  }
  return std::max<int64_t>(std::min(ceil_div(longest, tile_keys), most), 1);
}

void divide(Pass& pass, const Device& device, const Inputs& inputs, const MainKernel& kernel,
            bool deterministic) {
  const Problem& problem = pass.problem;
  pass.heads = problem.heads;
  pass.columns = counted(int64_t{problem.batch} * problem.heads, "heads in a batch");
  pass.splits = splits_for(device, inputs, pass, kernel.keys, deterministic);
  pass.copies = deterministic ? pass.splits.value : 1;

  const int64_t queries = std::clamp<int64_t>(inputs.max_seqlen_q, 1, kUnbounded);
  const int64_t column_bytes = queries * kernel.head_dim * (2 + 2 + 4);  // Q, dO and dQ.
  const int64_t fitting = std::max<int64_t>(device.l2_bytes / 2 / column_bytes, 1);
  const int64_t sections = ceil_div(pass.columns, fitting);
  pass.section_columns = ceil_div(pass.columns, std::max<int64_t>(sections, 1));
  const int64_t section_blocks = int64_t{pass.section_columns.value} * pass.splits.value;
  pass.blocks = counted(sections * section_blocks, "tiles of keys");
  pass.section_blocks = section_blocks;
}

template <class Element>
void launch(Call& call, const Inputs& inputs, const Pass& pass, const MainKernel& kernel) {
  const Schedule<kSlotRows> schedule(inputs, pass.problem, call.device);
  const Launch slots = {dim3(schedule.tiles()), dim3(kRowThreads)};
  call.launch<prepare_kernel<Element>>(slots, pass, schedule);
  kernel.launch(call, pass);
  call.launch<finish_kernel<Element>>(slots, pass, schedule);
}

void backward(Call& call, const Inputs& inputs, const Gradients& gradients) {
  Instance<Backend::kBackward, Gradients>::dispatch(call, inputs, gradients);
}
LLMKERN_OP(backward);

}  // namespace

void run(Call& call, const Inputs& inputs, const Gradients& gradients, const MainKernel& kernel) {
  Pass pass = {inputs.problem(1),        Extras::of(inputs),
               Rows::of(gradients.dout), Rows::of_lse(gradients.dlse),
               Rows::of(gradients.dq),   Rows::of(gradients.dk),
               Rows::of(gradients.dv)};
  const Problem& problem = pass.problem;
  divide(pass, call.device, inputs, kernel, gradients.deterministic);

  pass.head_slots = problem.cu_seqlens_q ? problem.tokens / kSlotRows + problem.sequence_count()
                                         : ceil_div(problem.tokens, kSlotRows);
  pass.slots = int64_t{pass.head_slots} * (problem.cu_seqlens_q ? problem.heads : pass.columns);
  pass.slot_floats = kSlotRows * kernel.head_dim;
  const int64_t floats = pass.copies * pass.slots * pass.slot_floats;
  if (!call.reserve_scratch(floats * sizeof(float) + pass.slots * sizeof(RowTerms))) return;
  pass.dq_sums = static_cast<float*>(call.scratch);
  pass.terms = reinterpret_cast<RowTerms*>(pass.dq_sums + floats);

  (inputs.q.dtype == Half::kDtype ? launch<Half> : launch<BFloat16>)(call, inputs, pass, kernel);
}

}  // namespace llmkern::attention::backward
