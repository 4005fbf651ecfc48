"""Prune, remap and quantize tables into one file for serving."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from embeddings.compress import hashmap, perfect_hash, pilot_search
from embeddings.compress.columns import ColumnBasis, nearest, shared_rows
from embeddings.compress.packing import TablePacking
from embeddings.compress.perfect_hash import PerfectHash
from embeddings.compress.prune import FullTable, RowPruner
from embeddings.compress.quantize import quantize, unpack
from embeddings.keys import is_among
from embeddings.tensorfile import Shapes, TensorFile, chunks, round_up

_TABLE_ALIGNMENT = 16
_CLUSTERED_ROWS = 30_000
_BY_TABLE = ("rows/", "decoder/", "pruned/")  # the id maps of all tables share their tensors


@dataclass(frozen=True)
class _Part:
    """One table in the output file, and the source of its rows."""

    packing: TablePacking
    pruner: RowPruner
    among_kept: range
    """The pruner's kept rows that belong to this part, as ranks among all kept rows."""
    basis: ColumnBasis | None = None

    def masks(self) -> Iterator[tuple[slice, np.ndarray]]:
        """Yield each chunk of the trained table with a mask of the rows that are in this part."""
        earlier = 0
        for chunk, is_kept in self.pruner.masks():
            numbers = earlier + is_kept.cumsum() - 1
            earlier = numbers[-1] + 1
            yield (
                chunk,
                is_kept & (numbers >= self.among_kept.start) & (numbers < self.among_kept.stop),
            )

    def keys_in_map(self) -> Iterator[np.ndarray]:
        masks = self.masks() if self.packing.shared_by is None else self.pruner.masks()
        for chunk, is_in_map in masks:
            yield self.pruner.table.keys[chunk][is_in_map]

    def packed(self, weights: np.ndarray, by_hessian: bool) -> np.ndarray:
        hessian = self.pruner.table.hessian
        if self.basis:
            weights = self.basis.encode(weights)
            hessian = self.basis.hessian
        return quantize(weights, self.packing.bits, hessian if by_hessian else None).packed()


def compress(
    path: Path,
    tables: Sequence[FullTable],
    packings: Sequence[TablePacking],
    by_hessian: bool,
    only: Mapping[str, np.ndarray] | None = None,
) -> None:
    """Write the compressed tables, chunk by chunk. `by_hessian` selects saliency pruning and GPTQ.

    `only` lists, per table, the keys that will be looked up. Only those are written, and they get
    the same vectors as from a complete file. The cost is proportional to their number, so trying a
    setting is cheap. Do not use `only` with shared rows, where a result depends on all keys of the
    map.
    """
    pruners = [
        RowPruner(table, packing.rows - 1, by_hessian, path.parent)
        for table, packing in zip(tables, packings, strict=True)
    ]
    parts = [
        part
        for pruner, packing in zip(pruners, packings, strict=True)
        for part in _parts_of(pruner, packing, by_hessian)
    ]
    only = {name: np.sort(keys) for name, keys in (only or {}).items()}
    pruned = {}
    if only:
        parts = [_shrunk_to_keys(part, only.get(part.pruner.table.name)) for part in parts]
    else:
        pruned = {pruner.table.name: pruner.table.rows - 1 - pruner.kept for pruner in pruners}

    file = _create_file(path, parts, pruned)
    if "remap" in file:
        hashmap.clear(file["remap"])
    id_maps = _id_maps(file, [part.packing for part in parts])
    for part, id_map in zip(parts, id_maps, strict=True):
        packing = part.packing
        rows = file[f"rows/{packing.name}"][: packing.bytes].reshape(packing.rows, -1)
        if isinstance(id_map, PerfectHash):
            pilot_search.build(id_map, part.keys_in_map, path.parent)
        if isinstance(id_map, PerfectHash) and packing.shared_by is not None:
            _write_shared_part(rows, id_map, part)
        else:
            _write_part(rows, id_map, part, by_hessian, only.get(part.pruner.table.name))
        if part.basis:
            file[f"decoder/{part.pruner.table.name}"][:] = part.basis.decoder
    for pruner in pruners:
        if pruned.get(pruner.table.name):
            _list_pruned_keys(file[f"pruned/{pruner.table.name}"], pruner)


def join_files(path: Path, files: Sequence[Path]) -> None:
    """Write what `compress` would have written for the tables of all of these files, in order."""
    sources = [TensorFile(file) for file in files]
    packings = [[TablePacking.from_note(note) for note in source.notes] for source in sources]
    all_packings = [packing for some in packings for packing in some]
    by_table = {
        name: source[name] for source in sources for name in source if name.startswith(_BY_TABLE)
    }
    shapes = {name: (tensor.dtype.type, tensor.shape) for name, tensor in by_table.items()}
    joined = _create_in_huge_pages(path, shapes | _map_shapes(all_packings), all_packings)
    for name, tensor in by_table.items():
        joined[name][:] = tensor
    id_maps = [each for pair in zip(sources, packings, strict=True) for each in _id_maps(*pair)]
    for target, id_map in zip(_id_maps(joined, all_packings), id_maps, strict=True):
        for ours, theirs in zip(_arrays_of(target), _arrays_of(id_map), strict=True):
            ours[:] = theirs


def _arrays_of(id_map: PerfectHash | np.ndarray) -> list[np.ndarray]:
    return list(vars(id_map).values()) if isinstance(id_map, PerfectHash) else [id_map]


def write_full_maps(path: Path, tables: Sequence[FullTable]) -> None:
    """Write only the hashmaps, for tables that are served uncompressed from their weights file."""
    packings = [TablePacking(table.name, table.dim, 32, table.rows) for table in tables]
    file = TensorFile.create(path, _map_shapes(packings))
    hashmap.clear(file["remap"])
    for table, id_map in zip(tables, _id_maps(file, packings), strict=True):
        assert isinstance(id_map, np.ndarray)
        keys = table.keys[1:]  # no key maps to the fallback row
        for chunk in chunks(len(keys), 8):
            hashmap.insert(id_map, keys[chunk], first_row=1 + chunk.start)


def _parts_of(pruner: RowPruner, packing: TablePacking, by_hessian: bool) -> list[_Part]:
    if packing.narrowing is None:
        return [_Part(packing, pruner, range(pruner.kept))]
    whole, rare = packing.parts
    basis = ColumnBasis.fit(pruner.table, whole.rows, pruner.fallback, rare.dim, by_hessian)
    return [
        _Part(whole, pruner, range(whole.rows - 1)),
        _Part(rare, pruner, range(whole.rows - 1, pruner.kept), basis),
    ]


def key_fingerprints(keys: np.ndarray) -> np.ndarray:
    """Return the high 32 bits of each key, as int32.

    Among n pruned keys, an unseen key is mistaken for a pruned one with a chance of n / 2^32.
    """
    return (keys >> 32).astype(np.int32)


def _list_pruned_keys(fingerprints: np.ndarray, pruner: RowPruner) -> None:
    filled = 0
    for chunk, is_kept in pruner.masks():
        keys = pruner.table.keys[chunk][~is_kept]
        keys = keys[1:] if chunk.start == 0 else keys  # the fallback row has no key
        fingerprints[filled : filled + len(keys)] = key_fingerprints(keys)
        filled += len(keys)
    fingerprints.sort()


def _shrunk_to_keys(part: _Part, keys: np.ndarray | None) -> _Part:
    """Return the part sized for `keys` only, with a hashmap as its id map.

    A hashmap gives the same results as a perfect hash, and needs no pilot search.
    """
    rows = part.packing.rows if keys is None else min(part.packing.rows, len(keys) + 1)
    return replace(part, packing=replace(part.packing, rows=rows, remap="hashmap"))


def _create_file(path: Path, parts: Sequence[_Part], pruned: Mapping[str, int]) -> TensorFile:
    """Create a file with room for each table's rows and id map."""
    packings = [part.packing for part in parts]
    shapes: dict[str, tuple[type[np.generic], tuple[int, ...]]] = {
        f"rows/{packing.name}": (np.uint8, (round_up(packing.bytes, _TABLE_ALIGNMENT),))
        for packing in packings
    }
    shapes |= _map_shapes(packings)
    for part in parts:
        if part.basis:
            shapes[f"decoder/{part.pruner.table.name}"] = (np.float32, part.basis.decoder.shape)
    shapes |= {f"pruned/{name}": (np.int32, (count,)) for name, count in pruned.items() if count}
    return _create_in_huge_pages(path, shapes, packings)


def _create_in_huge_pages(
    path: Path, shapes: Shapes, packings: Sequence[TablePacking]
) -> TensorFile:
    """Create the file in huge pages: a server on this machine will map these same cached pages."""
    file = TensorFile.create(path, shapes, notes=[packing.note() for packing in packings])
    file.use_huge_pages()
    return file


def _map_shapes(
    packings: Sequence[TablePacking],
) -> dict[str, tuple[type[np.generic], tuple[int, ...]]]:
    if any(packing.remap == "perfect" for packing in packings):
        return dict(perfect_hash.shapes([packing.map_shape for packing in packings]))
    return {"remap": (np.int64, (sum(packing.slots for packing in packings), 2))}


def _id_maps(
    file: TensorFile, packings: Sequence[TablePacking]
) -> Sequence[PerfectHash | np.ndarray]:
    """Return for each table its perfect hash, or its hashmap's slots."""
    if perfect_hash.is_in(file):
        return perfect_hash.by_table(file, [packing.map_shape for packing in packings])
    return np.split(file["remap"], np.cumsum([packing.slots for packing in packings]))[:-1]


def _write_shared_part(rows: np.ndarray, id_map: PerfectHash, part: _Part) -> None:
    """Write the rows that the rare ids share, and tag each id with its nearest shared row."""
    table, basis, bits = part.pruner.table, part.basis, part.packing.bits
    assert basis is not None
    step = 1 + len(part.among_kept) // _CLUSTERED_ROWS
    sample = np.concatenate(
        [chunk.start + np.flatnonzero(is_rare)[::step] for chunk, is_rare in part.masks()]
    )
    if len(sample):
        centres = shared_rows(basis.encode(table.weights[sample]), table.counts[sample])
        rows[1:] = quantize(centres, bits).packed()
    served = unpack(rows[1:], bits)
    for (chunk, is_kept), (_, is_rare) in zip(part.pruner.masks(), part.masks(), strict=True):
        shared = np.zeros(len(is_kept), np.int64)
        if is_rare.any():
            shared[is_rare] = 1 + nearest(served, basis.encode(table.weights[chunk][is_rare]))
        keys = table.keys[chunk][is_kept]
        id_map.tags[id_map.rows_of_members(keys)] = perfect_hash.tags_of(keys, shared[is_kept])


def _write_part(
    rows: np.ndarray,
    id_map: PerfectHash | np.ndarray,
    part: _Part,
    by_hessian: bool,
    only_keys: np.ndarray | None,
) -> None:
    """Quantize the fallback and the part's rows into `rows`, and enter their keys in `id_map`."""
    table = part.pruner.table
    rows[:1] = part.packed(part.pruner.fallback[None], by_hessian)
    next_row = 1
    for chunk, is_kept in part.masks():
        if only_keys is not None:
            is_kept &= is_among(table.keys[chunk], only_keys)
        count = int(is_kept.sum())
        if not count:
            continue
        keys = table.keys[chunk][is_kept]
        packed = part.packed(table.weights[chunk][is_kept], by_hessian)
        if isinstance(id_map, PerfectHash):
            places = id_map.rows_of_members(keys)
            rows[places] = packed
            id_map.fingerprints[places] = perfect_hash.fingerprints_of(keys)
        else:
            rows[next_row : next_row + count] = packed
            hashmap.insert(id_map, keys, next_row)
            next_row += count
