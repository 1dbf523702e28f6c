"""A process that compiles one program after another must not grow for ever."""

import gc
import re
import sys
import weakref
from functools import lru_cache

import pytest
from pirkit.dialects import Builder, pd
from pirkit.dialects.caching import CACHE_SIZE
from pirkit.dialects.ir.program import new_program
from pirkit.dialects.types import meta
from pirkit.formats import load, save
from pirkit.formats.mlir.text import print_mlir
from pirkit.tools import compile_program
from xdsl.ir import Block


def compile_distinct_program(number, folder):
    """No two have a shape, a name, a constant or a mesh axis in common."""
    rows, axis = 4 * (number + 2), f"axis{number}"
    block = Block()
    with Builder(block):
        x = pd.data(name=f"x{number}", shape=[rows, 8], dtype="float32")
        weight = pd.parameter(name=f"w{number}", shape=[8, rows], dtype="float32")
        bias = pd.parameter(name=f"b{number}", shape=[rows], dtype="float32")
        pd.fetch(pd.mean(pd.softmax(pd.relu(x @ weight + bias)) * (number + 0.5)), name=f"out{number}")
    program = new_program(block)
    for path in (folder / "program.json", folder / "program.mlir"):
        save(program, path)
        program = load(path)
    plan = {"mesh": {axis: 2}, "shard": {f"w{number}": ["_", axis]}}
    compile_program(program, passes="fuse,spmd-propagate,spmd-lower", plan=plan)


def our_caches():
    """Every `functools` cache of pirkit's."""
    caches = [item for item in gc.get_objects() if type(item) is type(lru_cache(len))]
    modules = [module for name, module in sys.modules.items() if name.startswith("pirkit.")]
    held = {id(value) for module in modules for value in vars(module).values()}
    return [cache for cache in caches if id(cache) in held or str(cache.__module__).startswith("pirkit.")]


def blocks_in_use():
    re.purge()  # Python's own caches have limits too
    sys._clear_type_cache()
    while gc.collect():  # a freed call lets go of its types only for the next round
        pass
    return sys.getallocatedblocks()


def test_all_that_a_compilation_leaves_behind_is_in_a_bounded_cache(tmp_path):
    def blocks_outside_caches(numbers):
        for number in numbers:
            compile_distinct_program(number, tmp_path)
        for cache in our_caches():
            if cache.cache_parameters()["maxsize"] is not None:
                cache.cache_clear()
        return blocks_in_use()

    before = blocks_outside_caches(range(4))
    after = blocks_outside_caches(range(4, 24))
    assert after - before < 100  # each program puts thousands into the caches


@pytest.mark.sweep
def test_memory_levels_off():
    def blocks_after(numbers):
        for number in numbers:
            block = Block()
            with Builder(block):
                x = pd.data(name=f"x{number}", shape=[number, 8], dtype="float32")
                pd.fetch(x * (number + 0.5), name=f"out{number}")
            print_mlir(new_program(block))
        return blocks_in_use()

    empty = blocks_after(range(5))
    full = blocks_after(range(5, 5 * CACHE_SIZE))  # the cache of small integers is the largest
    later = blocks_after(range(5 * CACHE_SIZE, 8 * CACHE_SIZE))
    assert later - full < 0.02 * (full - empty)


def test_a_type_keeps_its_identity_while_in_use_and_is_freed_after():
    held = meta((7, 77, 777), "float32")
    dropped = weakref.ref(meta((7, 77, 778), "float32"))
    for size in range(CACHE_SIZE):
        meta((size, 9999), "int8")
    gc.collect()
    assert meta([7, 77, 777], "float32") is held
    assert dropped() is None
