#include "csrc/attention/dispatch.h"

namespace llmkern::attention {
namespace {

void fa2(Call& call, const Inputs& inputs) { Instance<Backend::kFa2>::dispatch(call, inputs); }
LLMKERN_OP(fa2);

}  // namespace
}  // namespace llmkern::attention
