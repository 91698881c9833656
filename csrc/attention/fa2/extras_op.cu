#include "csrc/attention/dispatch.h"

namespace llmkern::attention {
namespace {

void fa2_extras(Call& call, const Inputs& inputs) {
  Instance<Backend::kFa2Extras>::dispatch(call, inputs);
}
LLMKERN_OP(fa2_extras);

}  // namespace
}  // namespace llmkern::attention
