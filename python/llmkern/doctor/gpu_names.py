"""A GPU's compute capability, from the name that nvidia-smi prints."""

import re

# The first that matches counts. A workstation card's number alone says nothing: RTX 5000 is three.
_NAMES = (
    (121, r"GB10|DGX Spark"),
    (120, r"RTX PRO \d+D?|RTX 6000D|RTX ?50[5-9]0D?"),
    (110, r"Thor"),
    (103, r"G?B300"),
    (100, r"G?B200|B100"),
    (90, r"G?H200|H100[A-Z]?|H800|H20"),
    (89, r"RTX \d+ (?:SFF )?Ada|RTX ?40[5-9]0D?|L40[SG]?|L4|L20|L2"),
    (87, r"Orin"),
    (86, r"RTX A\d+|RTX ?30[5-9]0|RTX 2050|A10[GM]?|A40|A16|A2|MX570"),
    (80, r"A100[DX]?|A800|A30X?|PG50[69]"),
    (
        75,
        r"Quadro RTX \d+|TITAN RTX|RTX ?20[678]0|GTX 16[356]0|T4G?|T(?:[456]|10|12|20)00|MX[45]50",
    ),
    (72, r"Xavier"),
    (70, r"V100S?|GV100|TITAN V"),
    (61, r"GTX? 10[3-8]0|TITAN Xp|P40?|Quadro P\d+|MX[123][35]0"),
    (60, r"G?P100"),
    (52, r"GTX 9[5-8]0|M[46]0"),
    (37, r"K80"),
)


def capability_of(name: str) -> int | None:
    words = " ".join(name.split())
    return next((sm for sm, names in _NAMES if re.search(rf"\b(?:{names})\b", words, re.I)), None)
