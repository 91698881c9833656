"""flash-attn's modules, on llmkern's kernels. The stand-in's wheel only imports from here.

Installed wheels name these modules, so none of them may move.
"""

DISTRIBUTION = "flash-attn"
RELEASE = "2.8.3"  # The one whose signatures and behaviour these modules follow.
VERSION = f"{RELEASE}+llmkern"
FA3_MODULE = "flash_attn_interface"

# Each module of the wheel, and those here whose `__all__` it has.
MODULES = {
    "flash_attn": ("functions",),
    "flash_attn.bert_padding": ("padding",),
    "flash_attn.flash_attn_interface": ("functions", "passes"),
    "flash_attn.layers": (),
    "flash_attn.layers.rotary": ("rotary",),
    "flash_attn.losses": (),
    "flash_attn.losses.cross_entropy": ("cross_entropy",),
    "flash_attn.ops": (),
    "flash_attn.ops.fused_dense": ("dense",),
    "flash_attn.ops.rms_norm": ("rms_norm",),
    "flash_attn.ops.triton": (),
    "flash_attn.ops.triton.cross_entropy": ("cross_entropy",),
    "flash_attn.ops.triton.layer_norm": ("layer_norm",),
    "flash_attn.ops.triton.rotary": ("rotary",),
    FA3_MODULE: ("fa3",),
}
