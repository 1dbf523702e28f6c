"""Run a Llama step with and without recompute, and print its working memory at several depths."""

import sys

from llama import llama_step
from pirkit.dialects.interface import interface
from pirkit.dialects.ir.program import main_function
from pirkit.passes import PassManager, new_pass
from pirkit.runtime import run
from pirkit.verify.samples import sample


def working_bytes(program):
    ports = interface(main_function(program))
    inputs = {name: sample(port, False, 0) for name, port in ports.inputs.items()}
    state = {name: sample(port, True, 0) for name, port in ports.state.items()}
    (rank,) = run(program, inputs, state).ranks
    return rank["peak_bytes"] - rank["state_bytes"]


def main(depths):
    print("layers  plain bytes  recomputed  freed")
    for layers in depths:
        program = llama_step(layers)
        before = working_bytes(program)
        PassManager([new_pass("auto_parallel_recompute")]).apply(program)
        after = working_bytes(program)
        print(f"{layers:6}  {before:11}  {after:10}  {1 - after / before:5.0%}")


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [2, 4, 8, 16, 32])
