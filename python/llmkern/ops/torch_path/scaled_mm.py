"""The PyTorch path of `scaled_mm`."""

from torch import Tensor


def scaled_mm(
    a: Tensor,
    b: Tensor,
    out: Tensor,
    scale_a: Tensor,
    scale_b: Tensor,
    bias: Tensor | None,
    azp: Tensor | None,
    azp_adj: Tensor | None,
) -> None:
    # float64 holds every INT8 sum exactly, and autocast leaves it alone.
    sums = a.double().reshape(out.numel() // b.shape[1], len(b)) @ b.double()
    if azp_adj is not None:
        sums -= azp_adj.double().reshape(1, -1) * (1 if azp is None else azp.reshape(-1, 1))
    sums *= scale_a.reshape(-1, 1)
    sums *= scale_b.reshape(1, -1)
    if bias is not None:
        sums += bias.reshape(1, -1)
    out.copy_(sums.view(out.shape))
