import tracemalloc

import numpy as np
import pytest
from safetensors.numpy import load_file

from embeddings.bags import Bags, offsets_of
from embeddings.compress import perfect_hash, pilot_search
from embeddings.compress.packing import Narrowing, TablePacking
from embeddings.compress.perfect_hash import MapShape
from embeddings.compress.prune import FullTable
from embeddings.compress.writer import compress
from embeddings.keys import MISSING_KEY, mix
from embeddings.serve.lookup import QuantizedTables
from embeddings.serve.perfect_remap import PerfectRemap
from embeddings.tables import Slot
from embeddings.tensorfile import TensorFile


def hashed(count, salt=0):
    return mix(np.arange(count), salt).view(np.int64)


def built(folder, key_sets):
    counts = [MapShape(len(keys)) for keys in key_sets]
    file = TensorFile.create(folder / "maps", perfect_hash.shapes(counts))
    for table, keys in zip(perfect_hash.by_table(file, counts), key_sets, strict=True):
        pilot_search.build(table, lambda keys=keys: np.array_split(keys, 16), folder)
        for chunk in np.array_split(keys, 16):
            table.fingerprints[table.rows_of_members(chunk)] = perfect_hash.fingerprints_of(chunk)
    return PerfectRemap(file, counts)


def rows_of(remap, key_sets):
    offsets = offsets_of(np.array([len(keys) for keys in key_sets]))
    return np.split(remap.rows(np.concatenate(key_sets), offsets), offsets[1:-1])


def test_each_key_has_a_row_of_its_own_and_no_row_is_left_over(tmp_path):
    sizes = [*range(40), *np.random.default_rng(0).integers(40, 600, 20), 0, 30_000, 0]
    key_sets = [hashed(size, salt) for salt, size in enumerate(sizes)]
    for rows in rows_of(built(tmp_path, key_sets), key_sets):
        assert sorted(rows) == list(range(1, len(rows) + 1))


@pytest.mark.parametrize(
    "keys",
    [np.arange(5000), np.arange(5000) << 40, hashed(5000) >> 30],
    ids=["consecutive", "equal low bits", "equal high bits"],
)
def test_keys_need_not_look_random(tmp_path, keys):
    (rows,) = rows_of(built(tmp_path, [keys]), [keys])
    assert sorted(rows) == list(range(1, 5001))


def test_keys_that_crowd_one_bucket_get_another_multiplier(tmp_path):
    first = int(mix(np.arange(1))[0]) | 1
    keys = (np.arange(1, 301, dtype=np.uint64) * np.uint64(pow(first, -1, 1 << 64))).view(np.int64)
    (rows,) = rows_of(built(tmp_path, [keys]), [keys])
    assert sorted(rows) == list(range(1, 301))
    assert TensorFile(tmp_path / "maps")["perfect/multipliers"][0] != first


def test_unknown_keys_pass_only_as_often_as_their_fingerprints_agree(tmp_path):
    key_sets = [hashed(20_000), hashed(0), hashed(3, 1)]
    strangers = [np.append(hashed(300_000, 2), [MISSING_KEY, 0])] * 3
    assert not np.any(rows_of(built(tmp_path, key_sets), strangers))


@pytest.mark.parametrize("kept", [20, 100, 4000])
def test_rare_ids_share_rows_and_one_unknown_id_in_256_gets_one(tmp_path, kept):
    random = np.random.default_rng(0)
    weights = np.outer(random.standard_normal(5000), random.standard_normal(16)).astype(np.float32)
    table = FullTable("t", hashed(5000), np.arange(5000, 0, -1), weights, np.eye(16))
    packing = TablePacking("t", 16, 16, kept, "perfect", Narrowing(20, 4, shared=True))
    compress(tmp_path / "tables", [table], [packing], by_hessian=False)
    served = QuantizedTables.open(tmp_path / "tables")

    known = served.lookup([Slot("x", "t", 16)], [Bags(table.keys[1:kept])])
    errors = known.vectors.numpy() - weights[1:kept]
    assert known.has_row[0].all() and errors.std() < 0.03 * weights.std()
    assert abs(errors[:19]).max() < 0.01 * abs(weights).max()
    assert packing.remap_bytes < 2.6 * kept + 200
    if kept == 4000:
        unknown = served.lookup([Slot("x", "t", 16)], [Bags(hashed(200_000, 2))])
        assert unknown.has_row[0].mean() == pytest.approx(1 / 256, rel=0.15)


def test_it_takes_under_5_bytes_a_key():
    assert all(perfect_hash.size(MapShape(keys)) < 5 * keys for keys in (100, 6040, 10**9))


def test_building_takes_no_more_memory_for_more_keys(tmp_path, monkeypatch):
    monkeypatch.setattr(pilot_search, "_HASHES_AT_ONCE", 1 << 13)
    peaks = []
    for count in (30_000, 240_000):
        keys = hashed(count)
        tracemalloc.start()
        remap = built(tmp_path, [keys])
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(np.unique(rows_of(remap, [keys]))) == count
    assert peaks[1] < peaks[0] + 2 * 210_000


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
def test_a_lookup_gives_what_it_does_with_the_hashmap(tmp_path, device):
    random = np.random.default_rng(0)
    tables = [
        FullTable(name, hashed(500, dim), np.arange(500, 0, -1), weights, np.eye(dim))
        for name, dim in (("a", 8), ("b", 16), ("c", 4))
        for weights in [random.standard_normal((500, dim), np.float32)]
    ]
    slots = [Slot("x", "b", 16, "mean"), Slot("y", "a", 8), Slot("z", "b", 16), Slot("w", "c", 4)]
    keys = np.concatenate([*(table.keys for table in tables), [MISSING_KEY]])
    bags = [Bags.of([random.choice(keys, n % 5 + 1) for n in range(400)]) for _ in slots]
    pooled = []
    for remap in ("hashmap", "perfect"):
        packings = [
            TablePacking(table.name, table.dim, bits, rows, remap)
            for table, bits, rows in zip(tables, (4, 32, 8), (500, 200, 1), strict=True)
        ]
        compress(tmp_path / remap, tables, packings, by_hessian=True)
        pooled.append(QuantizedTables.open(tmp_path / remap, device).lookup(slots, bags))
    np.testing.assert_array_equal(pooled[0].vectors.cpu(), pooled[1].vectors.cpu())
    for pair in zip(pooled[0].has_row, pooled[1].has_row, strict=True):
        np.testing.assert_array_equal(*pair)
    assert load_file(tmp_path / "perfect")["perfect/pilots"].dtype == np.uint16
