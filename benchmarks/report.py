"""What the report costs beside the passes, and how that grows with the layers and the ranks. CPU time."""

import gc
import time

from llama import MEGATRON, llama_step
from pirkit.formats import Plan
from pirkit.tools.compiling import Compilation, report_on


def seconds(layers, dp, mp, is_reported):
    size = {"batch": 2048, "hidden": 1024, "heads": 16, "kv_heads": 16}
    module, plan = llama_step(layers, **size), Plan.of({"mesh": {"dp": dp, "mp": mp}, "shard": MEGATRON})
    start = time.process_time()
    job = Compilation(module, plan, None, is_reported)
    job.run()
    page = report_on([job], None, "").html() if is_reported else ""
    return time.process_time() - start, len(page)


def report_cost(layers, dp=2, mp=2):
    (plain, _), (whole, size) = (min(seconds(layers, dp, mp, flag) for _ in range(2)) for flag in (False, True))
    gc.collect()
    print(
        f"{layers} layers, {dp * mp:,} ranks: passes {plain:.2f} s, report {whole - plain:.2f} s, page {size >> 10} KiB"
    )
    return whole - plain


if __name__ == "__main__":
    gc.disable()
    small, wide, uneven, deep = report_cost(8), report_cost(8, 1024, 16), report_cost(8, 1023, 16), report_cost(80)
    print(f"16,384 ranks against 4: {wide / small:.2f}; with an uneven batch: {uneven / small:.2f}")
    print(f"ten times the layers: {deep / small:.1f}")
