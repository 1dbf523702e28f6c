"""Starting, and reading and writing a 40-layer Llama AdamW step, beside Paddle and stock xDSL."""

import sys
import tempfile
from pathlib import Path

from llama import llama_step
from pirkit.formats import load, save
from pirkit.formats.mlir.text import print_mlir
from timing import best_in_turn, cpu_seconds, in_child, process_cost, show

SMALL = Path(__file__).resolve().parent.parent / "tests/models/mlp/model.json"


def our_json(path):
    loaded = []
    reading = cpu_seconds(lambda: loaded.append(load(path)))
    return reading, cpu_seconds(save, loaded[0], f"{path}.ours.json")


def paddles_json(path):
    import paddle

    paddle.enable_static()
    program = paddle.static.Program()
    reading = cpu_seconds(paddle.base.core.deserialize_pir_program, path, program)
    return reading, cpu_seconds(paddle.base.core.serialize_pir_program, program, f"{path}.paddles.json")


def whole(*command):
    return lambda: process_cost(*command)[0]


def main(folder):
    times = best_in_turn(whole("pirkit-opt", SMALL, "-p", "fuse"), whole(sys.executable, "-c", "import paddle"), runs=5)
    show("fuse a small model, whole process / import paddle", *times, 0.5)
    program, (text, generic, saved) = llama_step(40), (folder / name for name in ("a.mlir", "b.mlir", "model.json"))
    save(program, text)
    save(program, saved)
    generic.write_text(print_mlir(program, generic=True))
    times = best_in_turn(whole("pirkit-opt", text), whole("xdsl-opt", generic, "--print-op-generic"), runs=2)
    show(f"read and write {sum(1 for _ in program.walk())} ops of .mlir / xdsl-opt", *times, 0.4)
    turns = [(*in_child(our_json, saved), *in_child(paddles_json, saved)) for _ in range(3)]
    our_load, our_save, their_load, their_save = map(min, zip(*turns))
    show("load JSON / Paddle", our_load, their_load)
    show("load and save JSON / Paddle", our_load + our_save, their_load + their_save, 1)


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch))
