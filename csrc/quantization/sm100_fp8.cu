// FP8 on tcgen05. Its sums are FP32 in tensor memory, so there is one mode of accumulation.
#include "sm100_gemm.cuh"

namespace llmkern::quantization {

void scaled_mm_fp8(Call& call, const Problem& problem) {
  using Narrow = Sm100Gemm<1, 16, true>;
  using Wide = Sm100Gemm<1, 64, true>;
  using Large = Sm100Gemm<2, 256>;  // The largest MMA. Two of its tiles fill tensor memory.
  multiply<Swapped<Narrow, Wide>, Large>(call, problem);
}
LLMKERN_OP(scaled_mm_fp8);

}  // namespace llmkern::quantization
