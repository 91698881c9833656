"""The PyTorch path of `merge_attn_states`."""

from math import inf

import torch
from torch import Tensor


def merge_states(
    out: Tensor, lse: Tensor, prefix: Tensor, prefix_lse: Tensor, suffix: Tensor, suffix_lse: Tensor
) -> None:
    dtype = torch.promote_types(out.dtype, torch.float32)
    sides = torch.stack((prefix_lse, suffix_lse)).to(dtype)
    empty = sides.isinf()
    sides = sides.masked_fill(empty, -inf)
    terms = torch.stack((prefix.to(dtype), suffix.to(dtype))) * sides.softmax(0).mT[..., None]
    out.copy_(terms.masked_fill(empty.mT[..., None], 0).sum(0))
    lse.copy_(sides.logsumexp(0))
