"""The slot parser against a plain reading of the format, and its errors."""

import random
from decimal import Decimal
from fractions import Fraction
from unittest import mock

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pirkit.dialects.errors import PirkitError
from pirkit.distributed import QueueDataset, Slot
from pirkit.distributed.datasets import reader as slot_reader
from pirkit.distributed.datasets.numbers import Words
from pirkit.distributed.datasets.parser import BadLine, SlotFormat

SLOTS = [Slot("ids", [-1, 2]), Slot("tags", [-1, 1], lod_level=1), Slot("x", [-1, 1], "float32")]
GOOD = b"2 7 8 3 1 2 3 1 0.5\n"


def values_of(words, dtype):
    text = "".join(f"1 {word}\n" for word in words).encode()
    slots = [Slot("x", [-1], dtype)]
    samples, _ = SlotFormat(slots).parse(text)
    return samples.batch(slots, np.arange(len(samples)))["x"]


def nearest_float32(word):
    with np.errstate(over="ignore"):
        exact, guess = Fraction(Decimal(word)), np.float32(word)
        near = [x for x in (guess, *np.nextafter(guess, np.float32([-np.inf, np.inf]))) if np.isfinite(x)]
    return min(near, key=lambda x: (abs(Fraction(float(x)) - exact), x.view(np.int32) & 1))


def read(tmp_path, data, slots=SLOTS, **options):
    (tmp_path / "log.txt").write_bytes(data)
    dataset = QueueDataset()
    dataset.init(batch_size=1000, use_var=slots, **options)
    dataset.set_filelist([tmp_path / "log.txt"])
    return [{name: x.tolist() for name, x in batch.items()} for batch in dataset]


def test_ids_keep_all_64_bits():
    draw = random.Random(0)
    ids = [draw.getrandbits(bits) for bits in range(1, 65) for _ in range(9)]
    ids += [base + step for base in (2**53, 2**63, 2**64 - 2, *(10**n for n in range(20))) for step in (-1, 0, 1)]
    for chosen in (ids, ids + [5] * 5000, [-n for n in ids if n <= 2**63]):
        assert values_of(chosen, "int64").view(np.uint64).tolist() == [n % 2**64 for n in chosen]
    assert values_of(["+5", "007", "-0", "0" * 30 + "9"], "int64").tolist() == [5, 7, 0, 9]


@pytest.mark.parametrize("spelling", ["{!r}", "{:.4f}", "{:.0f}", "{:.18e}", "{:+G}", "{:.9g}", "{:.25f}"])
def test_floats_are_the_nearest_float32(spelling):
    draw = random.Random(0)
    words = [spelling.format(draw.gauss() * 10 ** draw.choice([0, 0, draw.randint(-47, 37)])) for _ in range(400)]
    assert values_of(words, "float32").tolist() == list(map(nearest_float32, words))


def test_floats_beside_a_tie_are_rounded_once():
    lows = np.float32([1, 0.1, 3e-5, 16777216, 123.456, 1e-40, 0])
    ties = [Decimal((float(x) + float(np.nextafter(x, np.float32(np.inf)))) / 2) for x in lows]
    words = [f"{tie * (1 + Decimal(step)):.{n}g}" for tie in ties for step in ("-1e-19", 0, "1e-19") for n in (19, 27)]
    words += [*map(str, ties), str(2**128 - 2**103 - 1), ".5", "5.", "-.5e1"]
    assert values_of(words, "float32").tolist() == list(map(nearest_float32, words))


def test_special_floats():
    got = values_of(["inf", "-Infinity", "NaN", "-0.0", "-0.155728638"], "float32")
    assert got.tobytes() == np.float32([np.inf, -np.inf, np.nan, -0.0, -0.155728638]).tobytes()


@pytest.mark.parametrize(
    "data",
    [
        GOOD * 2,
        (GOOD * 2).strip(),
        (GOOD * 2).replace(b"\n", b"\r\n"),
        b"\n \n" + GOOD + b"\r\n\t\n" + GOOD + b"\n\n ",
        (GOOD * 2).replace(b" ", b" \t "),
        (b"\xef\xbb\xbf" + GOOD) * 2,
    ],
)
@pytest.mark.parametrize("chunk", [1, 7, 1 << 20])
def test_ways_to_write_the_same_samples(tmp_path, monkeypatch, data, chunk):
    monkeypatch.setattr(slot_reader, "CHUNK_BYTES", chunk)
    want = {"ids": [[7, 8]] * 2, "tags": [[1], [2], [3]] * 2, "tags.lod": [0, 3, 6], "x": [[0.5]] * 2}
    assert read(tmp_path, data) == [want]


@pytest.mark.parametrize(
    "line, message",
    [
        (b"2 7 8 1 4", "slot 'x' (3 of 3): the line ends before it"),
        (b"2 7 8 1 4 1", "slot 'x' (3 of 3): the count is 1, but the line ends after 0 of them"),
        (b"2 7 8 1 4 1 0.5 1 9", "slot 'x' (3 of 3): it is the last in use_var, but '1' follows it"),
        (b"3 7 8 9 1 4 1 0.5", "slot 'ids' (1 of 3): the count is 3, but shape [-1, 2] takes 2 a sample"),
        (b"2 7 8 1 4 2 0.5 1", "takes 1 a sample; a slot whose length differs needs lod_level=1"),
        (b"2 7 8 0 1 0.5", "slot 'tags' (2 of 3): expected a count above 0, found '0'"),
        (b"2 7 8 -1 4 1 0.5", "expected a count above 0, found '-1'"),
        (b"2 7 8 4294967297 4 1 0.5", "slot 'tags' (2 of 3): '0.5' is not an integer"),
        (b"ids tags x", "slot 'ids' (1 of 3): expected a count above 0, found 'ids'"),
        (b"2 7 8.0 1 4 1 0.5", "slot 'ids' (1 of 3): '8.0' is not an integer"),
        (b"2 7 - 1 4 1 0.5", "'-' is not an integer"),
        (b"2 7 0x10 1 4 1 0.5", "'0x10' is not an integer"),
        (b"2 7 -0x1 1 4 1 0.5", "'-0x1' is not an integer"),
        (b"2 7 8 1 4 1 nan(1)", "'nan(1)' is not a number"),
        (b"2 7 8 1 4 1 +-1", "'+-1' is not a number"),
        (b"2 7 1_0 1 4 1 0.5", "'1_0' is not an integer"),
        (b"2 7 18446744073709551616 1 4 1 0.5", "'18446744073709551616' does not fit in 64 bits"),
        (b"2 7 -9223372036854775809 1 4 1 0.5", "does not fit in 64 bits"),
        (b"2 7 " + b"9" * 5000 + b" 1 4 1 0.5", "9...' does not fit in 64 bits"),
        (b"2 7 8 1 4 1 0,5", "slot 'x' (3 of 3): '0,5' is not a number"),
        (b"2 7 8 1 4 1 1e", "'1e' is not a number"),
        (b"2 7 8 1 4 1 1e39", "'1e39' is too large for float32"),
        (b"2 7\x008 1 4 1 0.5", r"'7\x008' is not an integer"),
        (GOOD.replace(b"\n", b"\r") * 2, "a carriage return alone does not end a line"),
        ("2 7 8".encode("utf-16"), "this is UTF-16"),
    ],
    ids=lambda value: repr(value)[:30],
)
@pytest.mark.parametrize("chunk", [50, 1 << 20])
def test_a_bad_line_names_the_file_line_and_slot(tmp_path, monkeypatch, line, message, chunk):
    monkeypatch.setattr(slot_reader, "CHUNK_BYTES", chunk)
    with pytest.raises(PirkitError) as caught:
        read(tmp_path, GOOD * 5 + b"\r\n" + line + b"\n" + GOOD)
    assert str(caught.value).startswith(f"{tmp_path}/log.txt:7: slot ") and message in str(caught.value)


def test_slots_of_several_kinds_in_any_order_with_counts_of_any_spelling(tmp_path):
    slots = [Slot(f"s{n}", [-1, 1], dtype, 1) for n, dtype in enumerate(["int64", "float32", "int64"])]
    slots[2:2] = [Slot("wide", [-1, 3, 4]), Slot("flat", [-1, 12]), Slot("one", [-1])]
    lengths = [[1, 9, 10], [123, 2, 1], [10, 11, 3]]
    lines = []
    for line, (first, second, last) in enumerate(lengths):
        counts = [first, second, 12, 12, 1, last]
        fields = [(["", "0", "+"][line] + str(n), *[str(10 * line + slot)] * n) for slot, n in enumerate(counts)]
        lines.append(" ".join(word for field in fields for word in field))
    (batch,) = read(tmp_path, "\n".join([*lines, ""]).encode(), slots)
    assert batch["wide"] == [[[n] * 4] * 3 for n in (2, 12, 22)]
    assert (batch["flat"], batch["one"]) == ([[n] * 12 for n in (3, 13, 23)], [4, 14, 24])
    for name, slot, own in zip(("s0", "s1", "s2"), (0, 1, 5), zip(*lengths)):
        assert batch[name] == [[10 * line + slot] for line, n in enumerate(own) for _ in range(n)]
        assert batch[f"{name}.lod"] == [0, *np.cumsum(own)]


MANY = [Slot(f"s{n}", [-1, 1], "float32" if n % 5 == 4 else "int64", 1) for n in range(60)]


def field(count, slot):
    values = ["7", "00", "-3", "99", "123", "0042"] + [".5", "2."] * (slot.dtype == "float32")
    return [str(count), *(values[n % len(values)] for n in range(int(count)))]


@pytest.mark.parametrize("counts", [(1, 9, 10, 99), (12, 100, 999), (20, 1000, 3, 10000), ("+12", "007", 15, "00002")])
def test_long_counts_in_many_slots(counts):
    draw = random.Random(0)
    lines = [" ".join(word for slot in MANY for word in field(draw.choice(counts), slot)) for _ in range(2)]
    samples, _ = SlotFormat(MANY).parse("\n".join(lines).encode())
    for row, line in enumerate(lines):
        batch = samples.batch(MANY, np.array([row]))
        assert [batch[slot.name].ravel().tolist() for slot in MANY] == plain_reading(line.encode(), MANY)


@pytest.mark.parametrize("count", ["00", "0", "-1", "1.", "1x", "\N{SUPERSCRIPT TWO}"])
def test_a_bad_count_after_many_long_ones(count):
    words = [word for slot in MANY[:-1] for word in field(12, slot)] + [count] + ["5"] * (count[0] == "1")
    with pytest.raises(BadLine, match=r"slot 's59' \(60 of 60\): expected a count above 0"):
        SlotFormat(MANY).parse(" ".join(words).encode())


def test_long_counts_do_not_cost_a_conversion_for_each_slot():
    text = " ".join(word for n, slot in enumerate(MANY) for word in field(10 + 3 * n, slot)).encode()
    with mock.patch.object(Words, "_take", autospec=True, side_effect=Words._take) as take:
        SlotFormat(MANY).parse(text)
    assert take.call_count <= 12


def test_a_line_without_end_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(slot_reader, "LINE_LIMIT", 1 << 20)
    with pytest.raises(PirkitError, match="log.txt:2: the line is longer than 1 MiB"):
        read(tmp_path, GOOD + b"1 " * 2**20)


def test_instance_ids_and_contents_are_skipped(tmp_path):
    options = {"parse_ins_id": True, "parse_content": True}
    assert read(tmp_path, "1 row-1 1 naïve ".encode() + GOOD, **options) == read(tmp_path, GOOD)
    with pytest.raises(PirkitError, match="log.txt:1: the instance id: the count is 2, but must be 1"):
        read(tmp_path, GOOD, **options)


def plain_reading(line, slots):
    """The values of each slot, or None for a bad line."""
    words, sample = line.split(), []
    try:
        for slot in slots:
            count, *words = words
            own, words = words[: int(count)], words[int(count) :]
            if not 0 < int(count) == len(own) == (len(own) if slot.lod_level else slot.width):
                return None
            if slot.dtype == "float32" and all(abs(float(word)) < 3.4028235e38 for word in own):
                sample.append([float(np.float32(float(word))) for word in own])
            elif slot.dtype == "int64" and all(-(2**63) <= int(word) < 2**64 for word in own):
                sample.append([(int(word) + 2**63) % 2**64 - 2**63 for word in own])
            else:
                return None
    except ValueError:
        return None
    return None if words else sample


def damaged_log(draw):
    kinds = [(draw.choice(["int64", "float32"]), draw.randrange(4)) for _ in range(draw.randint(1, 4))]
    slots = [Slot(str(n), [-1, width or 1], dtype, int(not width)) for n, (dtype, width) in enumerate(kinds)]
    text = bytearray()
    for _ in range(draw.randint(1, 4)):
        for dtype, width in kinds:
            values = [
                draw.getrandbits(draw.randint(1, 64)) if dtype == "int64" else round(draw.gauss(), draw.randrange(20))
                for _ in range(width or draw.randint(1, 3))
            ]
            text += " ".join(map(str, [len(values), *values, ""])).encode()
        text += b"\n"
    for _ in range(draw.randrange(3)):
        at = draw.randrange(len(text))
        text[at : at + draw.randrange(3)] = draw.choices(b"00129  \n\r\t.eE+-/:x\0\xb1\xff", k=draw.randrange(3))
    return slots, bytes(text)


@settings(max_examples=600)
@given(st.integers(0, 2**32))
def test_damaged_logs_are_read_exactly_or_refused_at_the_first_bad_line(seed):
    slots, text = damaged_log(random.Random(seed))
    want = {index: plain_reading(line, slots) for index, line in enumerate(text.split(b"\n")) if line.strip()}
    bad = [index for index, sample in want.items() if sample is None]
    try:
        samples, _ = SlotFormat(slots).parse(text)
    except BadLine as error:
        assert [error.index] == bad[:1]
        return
    batches = [samples.batch(slots, np.array([row])) for row in range(len(samples))]
    assert [[batch[slot.name].ravel().tolist() for slot in slots] for batch in batches] == list(want.values())
