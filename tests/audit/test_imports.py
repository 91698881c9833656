import ast
import re
from pathlib import Path

import pytest

from llmkern.audit.report import audit
from llmkern.audit.statements import guarded_imports, skim
from support import copy_sample, run_llmkern

PACKAGE = {
    "demo/__init__.py": "from .ops import attend\nVERSION = 1\nimport demo.sub, demo.layers.user",
    "demo/ops.py": "def attend(): ...",
    "demo/_C.abi3.so": "not read by the import check",
    "demo/sub/__init__.py": "",
    "demo/layers/user.py": "",
    "demo/typed.pyi": "",
    "demo/layers/norm.py": "",
    "demo/lazy/__init__.py": "def __getattr__(name): ...",
    "demo/aliases/__init__.py": "import os, sys\nsys.modules[__name__ + '.os'] = os",
    "shared/ours/__init__.py": "",
}


def dangling(wheel, source, file="demo/layers/user.py"):
    findings = audit(wheel({**PACKAGE, file: source})).findings
    assert all((f.code, f.severity, f.path) == ("dangling-import", "error", file) for f in findings)
    return [re.match(r"imports (\S+)", finding.message)[1] for finding in findings]


@pytest.mark.parametrize(
    ("source", "missing"),
    [
        ("import demo.factory.blocks", "demo.factory"),
        ("from demo.layers.rotary import apply", "demo.layers.rotary"),
        ("from . import norm, rotary", "demo.layers.rotary"),
        ("from ..rotary import apply", "demo.rotary"),
        ("from demo import rotary", "demo.rotary"),
        ("import demo.typed", "demo.typed"),
        ("import demo.lazy.gone", "demo.lazy.gone"),
        ("import shared.ours.gone", "shared.ours.gone"),
        ("def f():\n if x:\n  import demo.late", "demo.late"),
        ("try:\n import demo.gone\nexcept KeyError: ...", "demo.gone"),
        ("try: ...\nexcept ImportError:\n import demo.gone", "demo.gone"),
        ("try:\n def f():\n  import demo.gone\nexcept ImportError: ...", "demo.gone"),
        ("def f():\n if gpu.is_cuda():\n  import demo.late", "demo.late"),
        ("def f(n):\n if n < 2:\n  import demo.late", "demo.late"),
        ("x = 1; import demo.gone", "demo.gone"),
        ("from demo import (  # (Two.)\r\n ops,\r\n gone)", "demo.gone"),
        ("from demo \\\n import ops, \\\n gone", "demo.gone"),
        ("\ufeffimport demo.gone", "demo.gone"),
        ("if TYPE_CHECKING: ...\nelse:\n import demo.gone", "demo.gone"),
    ],
)
def test_an_import_of_a_module_that_is_not_there_is_an_error(wheel, source, missing):
    assert dangling(wheel, source) == [missing]


@pytest.mark.parametrize(
    "source",
    [
        "import torch.gone, shared.theirs",
        "from demo import VERSION, _C, attend, layers, ops",
        '"""\nimport demo.gone\n"""',
        "import demo._C.submodule",
        "from demo.lazy import anything",
        "import demo.aliases.os",
        "try:\n import demo.gone\nexcept (OSError, ImportError): ...",
        "try:\n import demo.gone\nexcept: ...",
        "with contextlib.suppress(ImportError):\n import demo.gone",
        "if importlib.util.find_spec('demo.gone'):\n import demo.gone",
        "if typing.TYPE_CHECKING:\n import demo.typed",
        "\ufeffimport demo.ops\r\npattern = '\\d'\r\n",
    ],
)
def test_an_import_that_works_or_is_guarded_is_no_error(wheel, source):
    assert dangling(wheel, source) == []


def severities(wheel, files):
    return [finding.severity for finding in audit(wheel({**PACKAGE, **files})).findings]


@pytest.mark.parametrize(
    "source",
    [
        "if sys.platform == 'win32':\n import demo.gone",
        "if platform.system() != 'Windows': ...\nelse:\n import demo.gone",
        "def f():\n if IS_WINDOWS:\n  import demo.gone",
        "def f():\n if os.name != 'nt':\n  return\n import demo.gone",
        "def f():\n if parse(torch.__version__) < V:\n  import demo.gone",
        "if RELEASE < 2:\n import demo.gone",
    ],
)
def test_an_import_for_another_platform_or_version_is_a_note(wheel, source):
    assert severities(wheel, {"demo/layers/user.py": source}) == ["note"]


@pytest.mark.parametrize(
    ("file", "text", "severity"),
    [
        ("demo/layers/user.py", "", "warning"),
        (
            "demo/layers/user.py",
            "try:\n import demo.layers.old\nexcept ImportError: ...",
            "warning",
        ),
        ("demo/layers/user.py", "if __name__ == '__main__':\n from . import old", "warning"),
        ("demo/layers/user.py", "KIND = 'old'", "warning"),
        ("demo/layers/user.py", "def f():\n from . import old", "error"),
        ("demo/layers/user.py", "MODELS = {'a': 'old'}\nload = importlib.import_module", "error"),
        ("demo/layers/user.py", "BACKEND = 'demo.layers.old.Backend'", "error"),
        ("demo-1.0.dist-info/entry_points.txt", "[x]\nrun = demo.layers.old:main", "error"),
    ],
)
def test_a_dangling_import_is_an_error_only_if_something_leads_to_it(wheel, file, text, severity):
    assert severities(wheel, {"demo/layers/old.py": "import demo.gone", file: text}) == [severity]


def test_skimming_finds_every_import_that_parsing_does():
    for file in sorted(Path(ast.__file__).parent.glob("[a-d]*.py")):
        parsed = {ast.dump(node) for node, _ in guarded_imports(file.read_bytes())}
        assert parsed <= set(map(ast.dump, skim(file.read_bytes()))), file


def test_a_package_cannot_supply_a_module_by_importing_it(wheel):
    assert dangling(wheel, "from . import gone", "demo/sub/__init__.py") == ["demo.sub.gone"]


def test_a_module_that_cannot_be_parsed_is_a_note(wheel):
    files = {"demo/old.py": "print 'x'", "demo/deep.py": "(" * 10**5, "demo/__init__.py": ""}
    report = audit(wheel({n: text and f"import demo.gone\n{text}" for n, text in files.items()}))
    assert report.ok
    assert [finding.code for finding in report.findings] == ["unread-module"] * 2


def test_a_wheel_with_a_dangling_import_is_never_written(tmp_path):
    project = copy_sample(tmp_path / "project")
    (project / "python/sample/vision.py").write_text("def f():\n    from sample.rotary import g\n")
    arguments = "--cuda", "12.9", "--arch", "sm80", "--out", tmp_path / "dist"
    result = run_llmkern("build", *arguments, cwd=project, status=1)
    assert "dangling-import: sample/vision.py imports sample.rotary on line 2" in result.stderr
    assert not list((tmp_path / "dist").iterdir())
