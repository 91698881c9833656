"""Stands in for `nvidia-smi`, of which build scripts ask the GPUs' compute capability."""

import os
import re
import sys

if __name__ == "__main__":
    words = " ".join(sys.argv[1:])
    query = re.search(r"--query-gpu[= ](\S+)", words)
    columns = query[1].split(",") if query else ["index", "name"]
    if query and "noheader" not in words:
        print(", ".join(columns))
    for index, sm in enumerate(os.environ["LLMKERN_SMS"].split()):
        known = {
            "index": str(index),
            "name": f"NVIDIA sm{sm}",
            "compute_cap": f"{sm[:-1]}.{sm[-1]}",
        }
        print(", ".join(known.get(column, "[N/A]") for column in columns))
