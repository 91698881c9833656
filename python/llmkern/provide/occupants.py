"""A script for the user's Python. It prints, as JSON, what has the names on its command line."""

import json
import sys
from importlib import metadata, util


def occupant(name: str) -> str:
    """The distributions with that name or that top-level module, or else where the module is."""
    found = set()
    for each in metadata.distributions():
        record = f"\n{each.read_text('RECORD')}"
        has_files = f"\n{name}/__init__.py," in record or f"\n{name}.py," in record
        if has_files or (each.metadata["Name"] or "").lower().replace("-", "_") == name:
            found.add(f"{each.metadata['Name']} {each.version}")
    spec = util.find_spec(name)
    return ", ".join(sorted(found)) or (spec and spec.origin) or ""


if __name__ == "__main__":
    print(json.dumps({name: occupant(name) for name in sys.argv[1:]}))
