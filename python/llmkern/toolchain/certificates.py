"""The certificates that the user has told pip or conda to trust, as behind a company's proxy."""

import os
import re
import ssl
from pathlib import Path

import platformdirs

from llmkern.toolchain.pip_settings import pip_setting

_VARIABLES = "SSL_CERT_FILE", "PIP_CERT", "REQUESTS_CA_BUNDLE", "CURL_CA_BUNDLE"
_SSL_VERIFY = re.compile(r"""^(?:ssl_verify|verify_ssl) *: *["']?(.*?)["']?(?: +#.*)?\s*$""", re.M)


def are_checked() -> bool:
    """Not if conda's `ssl_verify` is off. A lock's sha256 still vouches for each package."""
    return _conda_setting().lower() not in ("false", "no", "off", "0")


def bundle() -> bytes:
    """All of them and the system's, in PEM. It is empty if the user has named none."""
    named = [*map(os.environ.get, _VARIABLES), pip_setting("cert"), _conda_setting()]
    paths = [Path(name).expanduser() for name in named if name]
    if any(map(Path.exists, paths)) and (system := ssl.get_default_verify_paths().cafile):
        paths.append(Path(system))
    files = (file for path in paths for file in (path.iterdir() if path.is_dir() else [path]))
    return b"\n".join(file.read_bytes() for file in dict.fromkeys(files) if file.is_file())


def _conda_setting() -> str:
    """The value of `ssl_verify`, from the first place that has one in conda's order."""
    prefix = os.environ.get("CONDA_PREFIX")
    files = (
        os.environ.get("CONDARC"),
        prefix and Path(prefix, ".condarc"),
        *(Path.home() / name for name in (".condarc", ".conda/.condarc", ".mambarc")),
        Path(platformdirs.user_config_dir("conda"), ".condarc"),
        Path("/etc/conda/.condarc"),
    )
    texts = (Path(f).read_text("utf-8-sig") for f in files if f and Path(f).is_file())
    in_files = (value for text in texts for value in _SSL_VERIFY.findall(text))
    return os.environ.get("CONDA_SSL_VERIFY") or next(in_files, "")
