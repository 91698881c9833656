"""A matrix file's flags reach the compiler as typed."""

import json
import random
import zipfile

import pytest

from llmkern.build.nvcc_flags import escaped
from llmkern.errors import MatrixError
from support import build_sample, edit

PIECES = (
    "$HOME",
    "$(echo x)",
    "`echo x`",
    "${A}",
    "\\\\",
    '\\"',
    "\\n",
    "$<1:x>",
    "  ",
    *",;'&|*#[]~ü",
)


def test_macros_hold_the_very_text_that_was_typed(project, tmp_path):
    shuffled = random.Random(0).sample
    texts = [f'"<{i}{"".join(shuffled(PIECES, len(PIECES)))}>"' for i in range(4)]
    host_text = '"<$HOME;`echo`*>"'
    flags = [
        *(f"-DT0={texts[0]}", "-D", f"T1={texts[1]}", f"--define-macro=T2={texts[2]}"),
        *("-DPAIR=Pair<int,float>", "-DA=1,B=2", "-Xcompiler", f"-DHOST={host_text},-Wall -Wextra"),
    ]
    (project / "csrc/text.cu").write_text(
        "template <class, class> struct Pair {};\nPAIR pair;\nstatic_assert(A + B == 3 && ON);\n"
        "const char* texts[] = {T0, T1, T2, T3, HOST};\n"
    )
    source = f'{{ file = "csrc/text.cu", each = {{ ON = true, T3 = {json.dumps(texts[3])} }} }}'
    table = f'["csrc/scale.cu", {source}]\nflags = {json.dumps(flags)}'
    edit(project / "build_matrix.toml", '["csrc/scale.cu"]', table)
    wheel = build_sample(tmp_path / "dist", "--cuda", "12.2", "--arch", "80", project=project)
    library = zipfile.ZipFile(wheel).read("sample/_C/cu122-sm80.so")
    for text in (*texts, host_text):
        assert json.loads(text).encode() in library


@pytest.mark.parametrize("flags", [["-Xptxas", "-v;id"], ["-Wall$(id)"], ["-I`id`"]])
def test_a_flag_that_nvcc_would_leave_to_its_shell_is_refused(flags):
    with pytest.raises(MatrixError, match="leave to a shell"):
        list(escaped(flags))
