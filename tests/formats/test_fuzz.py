"""Every mutation of a file ends in a result or a clean error. PIRKIT_FUZZ sets how many are tried for each reader."""

import contextlib
import json
import os
import pickle
import random
import re
import warnings

import pytest
from pirkit.dialects import PirkitError
from pirkit.formats import load, load_plan, load_weights, parse, save
from pirkit.formats.mlir.text import print_mlir
from pirkit.formats.weights.tensors import write_npz
from sample_files import printed, safetensors
from support import Model, apply

COUNT = int(os.environ.get("PIRKIT_FUZZ", 120))
NUMBERS = [0, 1, -1, -2, 2, 7, 2**31, -(2**31) - 1, 2**63, 10**30, 0.5, 1e308]
VALUES = [
    *NUMBERS,
    None,
    True,
    "",
    "x",
    "\ud800",
    "1.add",
    "0.t_vec",
    "NULL",
    [],
    [[]],
    [-1],
    [0] * 70,
    {},
    {"#": "NULL"},
]
TOKEN = re.compile(r'%?[\w.]+|"[^"\n]*"|\s+|.')
PLAN = '[mesh]\ndp = 2\nmp = 3\n[shard]\nx = ["dp", "_"]\n"*.weight" = [["dp", "mp"], -1]\n[passes]\ndce = {}\n'


def mutate_json(text, draw):
    places, waiting = [], [document := json.loads(text)]
    while waiting:
        holder = waiting.pop()
        for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
            places.append((holder, key))
            waiting += [holder[key]] * isinstance(holder[key], dict | list)
    (holder, key), choice = draw.choice(places), draw.random()
    if choice < 0.15:
        del holder[key]
    else:
        alike = [other[at] for other, at in places if at == key]
        holder[key] = json.loads(json.dumps(draw.choice(alike if choice < 0.5 else VALUES)))
    return json.dumps(document).encode()


def mutate_text(text, draw):
    tokens = TOKEN.findall(text)
    at = draw.choice([index for index, token in enumerate(tokens) if token.strip()])
    alike = [token for token in tokens if token[0] == tokens[at][0]]
    number = re.sub(r"\d+", str(draw.choice(NUMBERS)), tokens[at], count=1)
    tokens[at] = draw.choice(["", tokens[at] * 2, draw.choice(tokens), draw.choice(alike), number, number])
    return "".join(tokens[: at if draw.random() < 0.05 else None]).encode()


def mutate_bytes(data, draw):
    data = bytearray(data)
    for _ in range(draw.randint(1, 3)):
        at = draw.randrange(len(data))
        data[at : at + draw.choice([1, 1, 1, 4])] = draw.choice([draw.randbytes(1), b"\xff" * 4, b"\0", b""])
    return bytes(data[: draw.randrange(len(data)) if draw.random() < 0.1 else None])


def read_program(path):
    """What was accepted can also be printed, read again and written."""
    program = load(path)
    return lambda: (parse(print_mlir(program)), write(program, path))


def write(program, path):
    with contextlib.suppress(PirkitError):
        save(program, path.with_suffix(".json"))


def sample(form):
    flow, training = Model("control_flow"), Model("mlp_sgd")
    program = flow.load()
    weights = load_weights(flow.weights, program)
    small = {name: x.reshape(-1)[:2] for name, x in weights.items()}
    lowered = apply(program, plan={"mesh": {"a": 2, "b": 3}, "shard": {"x": ["a", "b"]}})

    def read_weights(path):
        load_weights(path, program)

    return {
        "json": ((flow.folder / "model.json").read_text(), mutate_json, read_program),
        "training json": ((training.folder / "model.json").read_text(), mutate_json, read_program),
        "text": ((flow.folder / "model.pir").read_text(), mutate_text, read_program),
        "annotated text": (printed(), mutate_text, read_program),
        "mlir": (print_mlir(lowered), mutate_text, read_program),
        "generic mlir": (print_mlir(lowered, generic=True), mutate_text, read_program),
        "plan": (PLAN, mutate_text, lambda path: load_plan(path) and None),
        "pdiparams": (flow.weights.read_bytes(), mutate_bytes, read_weights),
        "pdparams": (pickle.dumps(small, 4), mutate_bytes, read_weights),
        "safetensors": (safetensors(small), mutate_bytes, read_weights),
        "npz": (write_npz(small), mutate_bytes, read_weights),
    }[form]


FORMS = ["json", "training json", "text", "annotated text", "mlir", "generic mlir", "plan"]
FORMS += ["pdiparams", "pdparams", "safetensors", "npz"]


@pytest.mark.parametrize("form", FORMS)
def test_mutations_end_cleanly(tmp_path, form):
    (original, mutate, read), path, refused = sample(form), tmp_path / "mutant", 0
    for seed in range(COUNT):
        path.write_bytes(mutate(original, random.Random(seed)))
        with warnings.catch_warnings(action="ignore"):
            try:
                use = read(path)
            except PirkitError as error:
                assert "mutant" in str(error), seed
                refused += 1
            else:
                if use:
                    use()
    assert 0 < refused < COUNT
