"""What the user has told pip, in variables and in its files."""

import configparser
import os
import sys
from pathlib import Path

import platformdirs


def pip_setting(name: str) -> str:
    """The value of an option such as `index-url`, or else an empty string."""
    if value := os.environ.get(f"PIP_{name.upper().replace('-', '_')}"):
        return value
    if (chosen := os.environ.get("PIP_CONFIG_FILE", "")) == os.devnull:
        return ""
    folders = "/etc/xdg/pip", "/etc", Path.home() / ".pip", platformdirs.user_config_dir("pip")
    settings = configparser.RawConfigParser(strict=False)
    settings.read([*(Path(f, "pip.conf") for f in (*folders, sys.prefix)), chosen], "utf-8")
    spellings = name, name.replace("-", "_")
    found = (settings.get(s, n, fallback="") for s in ("install", "global") for n in spellings)
    return next(filter(None, found), "")
