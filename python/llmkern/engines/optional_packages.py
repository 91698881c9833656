"""Packages that engines use if they find them, so that a broken one stops an engine."""

from llmkern.doctor.optional import OptionalPackage

OPTIONAL_PACKAGES = (
    OptionalPackage("flash_attn", "flash_attn.flash_attn_interface"),
    OptionalPackage("xformers", "xformers.ops"),
    OptionalPackage("vllm", "vllm", needs_extension=True),
    OptionalPackage("flashinfer", "flashinfer"),
)
