"""Packages that engines use if they find them, so that a broken one stops an engine."""

from llmkern.audit.findings import Finding
from llmkern.doctor.environment import Environment
from llmkern.doctor.optional import OptionalPackage
from llmkern.provide.environment import installed_version


class _FlashAttn(OptionalPackage):
    def finding(self, environment: Environment) -> Finding | None:
        if (failure := super().finding(environment)) or not (version := installed_version()):
            return failure
        message = f"flash-attn {version} is llmkern's stand-in, so it runs the kernels judged here."
        return Finding("stand-in", "note", message)


OPTIONAL_PACKAGES = (
    _FlashAttn("flash_attn", "flash_attn.flash_attn_interface"),
    OptionalPackage("xformers", "xformers.ops"),
    OptionalPackage("vllm", "vllm", needs_extension=True),
    OptionalPackage("flashinfer", "flashinfer"),
)
