import json
import os
from collections import Counter
from pathlib import Path

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

import llmkern
from cpu_vllm import bookkeeping
from llmkern.ops.torch_path import scaled_mm


class Worker(CPUWorker):
    """vLLM's CPU worker, which also keeps its calls of llmkern's ops in $CALL_COUNTS/RANK.json."""

    def __init__(self, *arguments, **options):
        torch.ops._C.init_cpu_memory_env = lambda nodes: None
        vars(_cpu_ops).update({n: f for n, f in vars(bookkeeping).items() if n.endswith("_cpu")})
        self.calls = Counter()
        # Attention is opaque to torch.compile. For scaled_mm, count what the compiled op calls.
        for module, name in (
            (llmkern, "flash_attn_varlen_func"),
            (llmkern, "write_kv_cache"),
            (scaled_mm, "scaled_mm"),
        ):
            setattr(module, name, self._counting(name, getattr(module, name)))
        super().__init__(*arguments, **options)

    def _counting(self, name, op):
        def counted(first, second, *arguments, **options):
            self.calls[name] += 1
            self.calls[f"{name}:{second.dtype}"] += 1
            if (lengths := options.get("seqused_k")) is not None:
                self.calls["largest batch"] = max(self.calls["largest batch"], len(lengths))
            if (ranges := options.get("bidirectional_ranges")) is not None:
                self.calls["last ranges"] = ranges.tolist()
            return op(first, second, *arguments, **options)

        return counted

    def _should_warm_up_model(self):
        return True  # The profiling run, as on a GPU.

    def execute_model(self, *arguments, **options):
        output = super().execute_model(*arguments, **options)
        path = Path(os.environ["CALL_COUNTS"], f"{self.rank}.json")
        path.with_suffix(".new").write_text(json.dumps(self.calls))
        path.with_suffix(".new").replace(path)
        return output
