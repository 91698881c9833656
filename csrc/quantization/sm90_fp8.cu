// FP8 on wgmma.
#include "sm90_gemm.cuh"

namespace llmkern::quantization {

void scaled_mm_fp8(Call& call, const Problem& problem) {
  using Fp8 = cutlass::float_e4m3_t;
  using Fast =
      Quickest<Sm90InTurn<Fp8, true>, Sm90Shared<Fp8, 128, true>, Sm90Shared<Fp8, 192, true>>;
  // Accurate FP8 keeps two sets of sums, so a warpgroup can take only half of a tile.
  using Accurate = Quickest<Sm90Shared<Fp8, 128>, Sm90Shared<Fp8, 192>>;
  // Decode waits for memory, so it has nothing to gain from the fast mode.
  if (problem.fast_accumulation) {
    multiply<Sm90Swapped<Fp8>, Fast>(call, problem);
  } else {
    multiply<Sm90Swapped<Fp8>, Accurate>(call, problem);
  }
}
LLMKERN_OP(scaled_mm_fp8);

}  // namespace llmkern::quantization
