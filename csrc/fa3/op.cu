#include "csrc/attention/dispatch.h"

namespace llmkern::attention {
namespace {

void fa3(Call& call, const Inputs& inputs) { Instance<Backend::kFa3>::dispatch(call, inputs); }
LLMKERN_OP(fa3);

}  // namespace
}  // namespace llmkern::attention
