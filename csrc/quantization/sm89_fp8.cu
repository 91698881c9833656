// FP8 on mma.sync, for sm89, sm120 and any SM without a kernel of its own.
#include "sm80_gemm.cuh"

namespace llmkern::quantization {

void scaled_mm_fp8(Call& call, const Problem& problem) {
  using Accurate = Sm80Tiles<cutlass::float_e4m3_t, cutlass::arch::OpMultiplyAdd>;
  using Fast = Sm80Tiles<cutlass::float_e4m3_t, cutlass::arch::OpMultiplyAddFastAccum>;
  // Decode waits for memory, so it has nothing to gain from the fast mode.
  if (problem.fast_accumulation) {
    multiply<Accurate::Few, Fast::Largest, Fast::Large>(call, problem);
  } else {
    multiply<Accurate::Few, Accurate::LargeTwoSums>(call, problem);
  }
}
LLMKERN_OP(scaled_mm_fp8);

}  // namespace llmkern::quantization
