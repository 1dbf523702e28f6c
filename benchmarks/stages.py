"""CPU time and memory of each stage of the main job on a Llama AdamW step, by depth; and Paddle's I/O beside it.

Each depth runs in a process of its own. Usage: stages.py [LAYERS ...]
"""

import gc
import importlib.util
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from llama import MEGATRON, llama_step
from pirkit.dialects.program import main_function
from pirkit.formats import Plan, load, save
from pirkit.passes import new_pass
from pirkit.spmd import annotate


def timed(seconds, name, work, *args):
    start = time.process_time()
    result = work(*args)
    seconds[name] = time.process_time() - start
    return result


def ours(path):
    gc.disable()  # as the commands do
    seconds, passes = {}, {name: new_pass(name) for name in ("fuse", "spmd-propagate", "spmd-lower")}
    program = timed(seconds, "read JSON", load, path)
    timed(seconds, "write JSON", save, program, path.with_name("again.json"))
    annotate(main_function(program), Plan.of({"mesh": {"dp": 2, "mp": 2}, "shard": MEGATRON}))
    graph_fusions = [part for part in passes.pop("fuse").parts() if part.phase.name == "GRAPH"]
    timed(seconds, "fuse", lambda: [fusion.apply(None, program) for fusion in graph_fusions])
    for name, step in passes.items():
        timed(seconds, name, step.apply, None, program)
    timed(seconds, "write .mlir", save, program, path.with_name("out.mlir"))
    timed(seconds, "read .mlir", load, path.with_name("out.mlir"))
    return {**seconds, "peak MB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024}


def paddles(path):
    import paddle

    paddle.enable_static()
    seconds, program = {}, paddle.static.Program()
    timed(seconds, "Paddle reads JSON", paddle.base.core.deserialize_pir_program, str(path), program)
    timed(seconds, "Paddle writes JSON", paddle.base.core.serialize_pir_program, program, str(path.with_name("p.json")))
    return {**seconds, "ops in Paddle": program.num_ops()}


def generate(path, layers):
    save(llama_step(int(layers)), path)
    return {}


def in_child(*args):
    done = subprocess.run([sys.executable, __file__, "--child", *map(str, args)], capture_output=True, check=True)
    return json.loads(done.stdout.splitlines()[-1])


def main(depths):
    columns = []
    for layers in depths:
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder) / "model.json"
            in_child("generate", path, layers)
            columns.append(
                in_child("ours", path) | (in_child("paddles", path) if importlib.util.find_spec("paddle") else {})
            )
    print(f"{'layers':20}", *(f"{layers:9}" for layers in depths), " last/first")
    for row in columns[0]:
        print(
            f"{row:20}", *(f"{column[row]:9.2f}" for column in columns), f"{columns[-1][row] / columns[0][row]:11.1f}"
        )


if __name__ == "__main__":
    if sys.argv[1:2] == ["--child"]:
        print(json.dumps(globals()[sys.argv[2]](Path(sys.argv[3]), *sys.argv[4:])))
    else:
        main([int(layers) for layers in sys.argv[1:]] or [4, 40])
