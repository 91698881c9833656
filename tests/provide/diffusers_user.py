"""A program that knows nothing of llmkern: diffusers' flash backends, against its native one."""

import torch
from diffusers import FluxTransformer2DModel
from diffusers.models import attention_dispatch as dispatch
from torch.testing import assert_close

torch.manual_seed(0)
model = FluxTransformer2DModel(
    in_channels=4,
    num_layers=1,
    num_single_layers=1,
    attention_head_dim=16,
    num_attention_heads=2,
    joint_attention_dim=8,
    pooled_projection_dim=8,
    axes_dims_rope=(4, 4, 8),
)
inputs = {
    "hidden_states": torch.randn(2, 30, 4),
    "encoder_hidden_states": torch.randn(2, 7, 8),
    "pooled_projections": torch.randn(2, 8),
    "timestep": torch.rand(2),
    "img_ids": torch.rand(30, 3),
    "txt_ids": torch.rand(7, 3),
}


def step(backend):
    model.set_attention_backend(backend)
    with torch.profiler.profile() as profile:
        image = model(**inputs).sample
    calls = [event for event in profile.events() if event.name == "llmkern::attention"]
    assert len(calls) == (0 if backend == "native" else 2)
    return image, torch.autograd.grad(image.square().mean(), list(model.parameters()))


expected = step("native")
for name in "flash", "flash_varlen":
    assert_close(step(name), expected)


class ContextParallel(torch.autograd.Function):
    """diffusers' ring and Ulysses attention call the two passes like this."""

    forward = staticmethod(dispatch._flash_attention_forward_op)
    backward = staticmethod(dispatch._flash_attention_backward_op)


qkv = [torch.randn(2, 30, 2, 16, requires_grad=True) for _ in "qkv"]
outputs = ContextParallel.apply(*qkv), dispatch.dispatch_attention_fn(*qkv, backend="native")
assert_close(*((out, torch.autograd.grad(out.square().sum(), qkv)) for out in outputs))
