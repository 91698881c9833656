"""Refusing bad lengths and indices. A kernel cannot raise, so it gives NaN for the same ones."""

from torch import Tensor

from llmkern.runtime.errors import ArgumentError


def require_within(what: str, values: Tensor, least: int, most: int, fix: str) -> None:
    outside = values[(values < least) | (values > most)]
    if len(outside):
        raise ArgumentError(
            f"{what} must be from {least} to {most}, but one is {outside[0]}.", fix=fix
        )


def boundaries(name: str, values: Tensor, tokens: int) -> list[int]:
    fix = f"Pass the running sum of the sequences' lengths as {name}, beginning with 0."
    require_within(f"The entries of {name}", values, 0, tokens, fix)
    require_within(f"The differences of {name}", values.diff(), 0, tokens, fix)
    return values.tolist()


def require_pages(table: str, pages: Tensor, cache: Tensor) -> None:
    fix = "Give each sequence a place in the cache for every key that it has."
    require_within(f"The entries of {table} that are in use", pages, 0, len(cache) - 1, fix)
