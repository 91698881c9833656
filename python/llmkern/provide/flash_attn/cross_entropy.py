"""Cross-entropy in PyTorch, a few rows at a time, so that no float32 copy of the logits is made."""

from typing import Any, cast

import torch
from torch import Tensor

from llmkern.ops import checks
from llmkern.provide.flash_attn import absent
from llmkern.runtime.errors import ArgumentError

__all__ = ["CrossEntropyLoss", "cross_entropy_loss"]

_LOGITS_AT_ONCE = 1 << 25


def cross_entropy_loss(
    logits: Tensor,
    labels: Tensor,
    precomputed_lse: Tensor | None = None,  # A shortcut, which is not taken.
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    lse_square_scale: float = 0.0,
    ignore_index: int = -100,
    inplace_backward: bool = False,
    process_group: Any = None,
) -> tuple[Tensor, Tensor]:
    """Each row's loss in float32, and the part of it that is `lse_square_scale` * log-sum-exp².

    With `inplace_backward`, the gradient takes the memory of the logits.
    """
    if process_group is not None and process_group.size() > 1:
        absent.refuse(process_group=process_group)
    if logits.ndim != 2:
        raise checks.wrong_shape("logits", logits, "(rows, classes)")
    if labels.shape != logits.shape[:1]:
        raise checks.wrong_shape("labels", labels, (len(logits),))
    counts = labels != ignore_index
    classes = labels.long().where(counts, 0)[:, None]
    options = label_smoothing, logit_scale, lse_square_scale, inplace_backward
    losses = _CrossEntropy.apply(logits, classes, counts, *options)  # type: ignore[no-untyped-call]
    return cast(tuple[Tensor, Tensor], losses)


class _CrossEntropy(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, classes: Tensor, counts: Tensor, *options: Any) -> Any:
        smoothing, scale, z_scale, _ = ctx.options = options
        lse = torch.cat([(logits[rows].float() * scale).logsumexp(1) for rows in _runs(logits)])
        expected = logits.gather(1, classes)[:, 0].float()
        if smoothing:
            expected = expected.lerp(logits.mean(1, dtype=torch.float32), smoothing)
        z_losses = (z_scale * lse * lse).where(counts, 0)
        ctx.save_for_backward(logits, classes, counts, lse)
        ctx.mark_non_differentiable(z_losses)
        return (lse - scale * expected).where(counts, 0) + z_losses, z_losses

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *douts: Tensor) -> Any:
        logits, classes, counts, lse = ctx.saved_tensors
        smoothing, scale, z_scale, in_place = ctx.options
        result = logits.detach() if in_place else torch.empty_like(logits)
        for rows in _runs(logits):
            own_lse = lse[rows, None]
            slopes = (logits[rows].float() * scale).sub_(own_lse).exp_()
            if z_scale or smoothing:
                slopes.mul_(1 + 2 * z_scale * own_lse).sub_(smoothing / logits.shape[1])
            slopes.scatter_add_(1, classes[rows], torch.full_like(own_lse, smoothing - 1))
            slopes.mul_(scale * douts[0][rows, None])
            result[rows] = slopes.masked_fill_(~counts[rows, None], 0)
        return result, *[None] * 6


def _runs(logits: Tensor) -> list[slice]:
    rows = max(1, _LOGITS_AT_ONCE // logits.shape[1])
    return [slice(start, start + rows) for start in range(0, max(1, len(logits)), rows)]


class CrossEntropyLoss(torch.nn.Module):
    """`cross_entropy_loss`, reduced over the rows that count."""

    def __init__(
        self,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        logit_scale: float = 1.0,
        lse_square_scale: float = 0.0,
        inplace_backward: bool = False,
        process_group: Any = None,
        return_z_loss: bool = False,
    ) -> None:
        super().__init__()
        if reduction not in ("mean", "sum", "none"):
            raise ArgumentError(f'reduction must be "mean", "sum" or "none", but is {reduction!r}.')
        self.ignore_index, self.reduction = ignore_index, reduction
        self.label_smoothing, self.logit_scale = label_smoothing, logit_scale
        self.lse_square_scale, self.return_z_loss = lse_square_scale, return_z_loss
        self.inplace_backward, self.process_group = inplace_backward, process_group

    def forward(self, input: Tensor, target: Tensor, precomputed_lse: Tensor | None = None) -> Any:
        scales = self.label_smoothing, self.logit_scale, self.lse_square_scale
        options = self.ignore_index, self.inplace_backward, self.process_group
        results: tuple[Tensor, ...]
        results = cross_entropy_loss(input, target, precomputed_lse, *scales, *options)
        if self.reduction != "none":
            rows = (target != self.ignore_index).sum() if self.reduction == "mean" else 1
            results = tuple(each.sum() / rows for each in results)
        return results if self.return_z_loss else results[0]
