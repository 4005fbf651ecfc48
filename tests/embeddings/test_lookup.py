"""The served tables, against a decoder that shares no code with them."""

import numpy as np
import pytest
from safetensors.numpy import load_file

from embeddings.bags import Bags
from embeddings.compress import hashmap
from embeddings.compress.packing import Narrowing, TablePacking
from embeddings.compress.prune import FullTable
from embeddings.compress.quantize import BITS
from embeddings.compress.writer import compress
from embeddings.keys import MISSING_KEY
from embeddings.serve.lookup import QuantizedTables, device_rows
from embeddings.tables import Slot

ROWS = 200
ABSENT = 12345


def table(name, dim, seed=0):
    random = np.random.default_rng(seed)
    keys = np.append(MISSING_KEY, random.integers(-(2**63), 2**63 - 1, ROWS - 1))
    keys[1:4] = [5, 2**32 + 5, 0]
    weights = random.normal(size=(ROWS, dim)).astype(np.float32)
    return FullTable(name, keys, np.arange(ROWS, 0, -1), weights, np.eye(dim))


def decode(path, packing):
    """Rows by key, and the fallback row, read value by value from the file."""
    file = load_file(path)
    bits = packing.bits
    dim = packing.dim
    rows = []
    for raw in file[f"rows/{packing.name}"][: packing.bytes].reshape(packing.rows, -1):
        if bits > 8:
            rows.append(np.frombuffer(raw.tobytes(), f"<f{bits // 8}"))
            continue
        scale, bias = np.frombuffer(raw[:4].tobytes(), "<f2").astype(float)
        packed = int.from_bytes(raw[4:].tobytes(), "little")
        rows.append(np.array([(packed >> bits * n) % 2**bits for n in range(dim)]) * scale + bias)
    return {key: rows[row + 1] for key, row in file["remap"].tolist() if key != -1}, rows[0]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("kept", [ROWS - 1, 32, 0])
@pytest.mark.parametrize("bits", BITS)
@pytest.mark.parametrize("dim", [4, 12, 64])
def test_lookup_equals_the_decoder(tmp_path, dim, bits, kept, device):
    full = table("t", dim)
    packing = TablePacking("t", dim, bits, kept + 1)
    path = tmp_path / "t"
    compress(path, [full], [packing], by_hessian=True)
    rows, fallback = decode(path, packing)
    assert len(rows) == kept
    for key, row in rows.items():
        original = full.weights[full.keys == key][0]
        assert np.abs(row - original).max() <= np.ptp(original) / (2 ** min(bits, 8) - 1) + 0.01

    keys = full.keys[1:].tolist()
    bags = [[ABSENT], keys[:1], [MISSING_KEY], keys[1:3], [keys[-1], ABSENT, keys[0]], keys]
    weights = np.linspace(-1, 2, sum(map(len, bags)), dtype=np.float32)
    tables = QuantizedTables.open(path, device)
    for pooling, weighted in (("sum", False), ("mean", False), ("mean", True)):
        batch = Bags.of(bags)
        batch = Bags(batch.ids, batch.offsets, weights if weighted else None)
        pooled = tables.lookup([Slot("t", "t", dim, pooling)], [batch])
        each = iter(batch.weights_or_ones)
        sums = [
            sum(next(each) * rows.get(key, fallback).astype(float) for key in bag) for bag in bags
        ]
        expected = [
            s / (len(b) if pooling == "mean" else 1) for s, b in zip(sums, bags, strict=True)
        ]
        np.testing.assert_allclose(pooled.vectors.cpu(), expected, atol=2e-4)
        assert pooled.has_row[0].tolist() == [key in rows for bag in bags for key in bag]


def test_slots_may_come_in_any_order_and_share_tables(tmp_path):
    full = {"a": table("a", 8), "b": table("b", 4, seed=1), "c": table("c", 16, seed=2)}
    packings = [
        TablePacking("a", 8, 32, ROWS),
        TablePacking("b", 4, 2, 1),
        TablePacking("c", 16, 32, ROWS),
    ]
    compress(tmp_path / "t", list(full.values()), packings, by_hessian=False)
    slots = [Slot("x", "c", 16), Slot("y", "a", 8), Slot("z", "c", 16)]
    places = [[7, 8], [9, 10], [11, 12]]
    bags = [Bags(full[slot.table].keys[at]) for slot, at in zip(slots, places, strict=True)]
    expected = [full[slot.table].weights[at] for slot, at in zip(slots, places, strict=True)]
    pooled = QuantizedTables.open(tmp_path / "t").lookup(slots, bags)
    np.testing.assert_array_equal(pooled.vectors, np.hstack(expected))


def test_a_trial_file_answers_as_the_whole_file_does(tmp_path):
    full = table("t", 8)
    packings = [TablePacking("t", 8, 4, 90)]
    asked = np.sort(full.keys[::9])
    compress(tmp_path / "whole", [full], packings, True)
    compress(tmp_path / "trial", [full], packings, True, only={"t": asked})
    whole, trial = (
        QuantizedTables.open(tmp_path / n).lookup([Slot("t", "t", 8)], [Bags(asked)])
        for n in ("whole", "trial")
    )
    np.testing.assert_array_equal(whole.vectors, trial.vectors)


@pytest.mark.parametrize("remap", ["hashmap", "perfect"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_narrow_rows_lose_nothing_of_a_tail_that_has_so_few_directions(tmp_path, remap, device):
    full, other = table("t", 16), table("other", 8)
    random = np.random.default_rng(1)
    full.weights[20:] = full.weights[0] + random.normal(size=(180, 3)) @ random.normal(size=(3, 16))
    packings = [
        TablePacking("t", 16, 32, ROWS, remap, Narrowing(whole_rows=20, columns=4)),
        TablePacking("other", 8, 32, ROWS, remap),
    ]
    compress(tmp_path / "t", [full, other], packings, by_hessian=True)
    compress(tmp_path / "trial", [full, other], packings, True, {"t": full.keys[[3, 50, 199]]})

    rows = [[3], [50], [0], [3, 199, 0]]
    keys = np.append(ABSENT, full.keys[1:])
    bags = Bags.of([keys[bag] for bag in rows])
    slots = [Slot("a", "t", 16, "mean"), Slot("b", "other", 8), Slot("c", "t", 16, "sum")]
    wanted = [
        [*full.weights[bag].mean(0), *other.weights[7], *full.weights[bag].sum(0)] for bag in rows
    ]
    for name in ("t", "trial"):
        tables = QuantizedTables.open(tmp_path / name, device)
        pooled = tables.lookup(slots, [bags, Bags(other.keys[[7] * 4]), bags])
        np.testing.assert_allclose(pooled.vectors.cpu(), wanted, atol=0.03)
        assert pooled.has_row[2].tolist() == [True, True, False, True, True, False]
    forgetting = tables.withholding("t", keys[[50]]).lookup(slots[:1], [bags]).vectors
    assert forgetting[1].tolist() == forgetting[2].tolist()


def test_a_map_always_has_a_free_slot():
    assert all(hashmap.capacity(keys) > keys for keys in range(100))


@pytest.mark.parametrize("bits", BITS)
def test_rows_for_cuda_are_padded_and_keep_their_bytes(bits):
    packing = TablePacking("t", 12, bits, 3)
    raw = np.arange(packing.bytes, dtype=np.uint8)
    rows, dim = device_rows(raw, packing)
    assert rows.shape[1] % 16 == 0 and dim * bits % 32 == 0
    np.testing.assert_array_equal(rows[:, : packing.bytes // 3].ravel(), raw)
