"""A wheel's version: setuptools-scm's, with a label that says which variants are inside."""

import re

from packaging.version import Version

# Public indexes accept no local version, so a pin to this one cannot match a stranger's upload.
KERNEL_FREE = "cpu"


def labelled(version: str, label: str) -> str:
    """`version` with `label` opening its local part, in place of any label that it had."""
    parsed = Version(version)
    parts = parsed.local.split(".") if parsed.local else []
    kept = [part for part in parts if not re.fullmatch(rf"cu\d+|sm\d+|{KERNEL_FREE}", part)]
    return f"{parsed.public}+{'.'.join([label, *kept])}"
