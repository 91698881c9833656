"""The public name of llmkern's errors."""

from llmkern.runtime.errors import *  # noqa: F403
