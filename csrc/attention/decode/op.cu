#include "csrc/attention/dispatch.h"

namespace llmkern::attention {
namespace {

void decode(Call& call, const Inputs& inputs) {
  Instance<Backend::kDecode>::dispatch(call, inputs);
}
LLMKERN_OP(decode);

}  // namespace
}  // namespace llmkern::attention
