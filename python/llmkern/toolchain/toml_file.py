"""Reading a lock or a matrix file."""

import sys
from pathlib import Path
from typing import Any

from llmkern.runtime.errors import MatrixError

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

MAX_TOML_BYTES = 1 << 20


def read_toml(path: Path) -> dict[str, Any]:
    try:
        if path.stat().st_size > MAX_TOML_BYTES:
            raise MatrixError(f"{path} is over the limit of 1 MiB.", fix="Check that it is TOML.")
        # Floats stay text, so that an unquoted 12.10 is not 12.1.
        return tomllib.loads(path.read_text(encoding="utf-8-sig"), parse_float=str)
    except OSError as error:
        raise MatrixError(f"Cannot read {path}: {error.strerror}.") from error
    except UnicodeDecodeError as error:
        raise MatrixError(f"{path} is not UTF-8 text.", fix="Save it as UTF-8.") from error
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise MatrixError(
            f"{path} is not valid TOML: {error}.",
            fix='Put text in straight quotes, like "90a", and write paths with forward slashes.',
        ) from error
