// INT8 on wgmma.
#include "sm90_gemm.cuh"

namespace llmkern::quantization {

void scaled_mm_int8(Call& call, const Problem& problem) {
  using Large = Quickest<Sm90InTurn<int8_t>, Sm90Shared<int8_t, 192>>;
  multiply<Sm90Swapped<int8_t>, Large>(call, problem);
}
LLMKERN_OP(scaled_mm_int8);

}  // namespace llmkern::quantization
