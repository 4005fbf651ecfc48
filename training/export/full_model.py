"""A neural component before compression: its fp32 tables, and the curvature of its loss."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from embeddings.compress.prune import FullTable
from embeddings.compress.writer import write_full_maps
from embeddings.serve.lookup import QuantizedTables
from embeddings.serve.topk import QuantizedVectors
from embeddings.tensorfile import TensorFile, chunks, save_tensors
from embeddings.train.weights import TablePiece
from recommender.features.schema import Calibration
from recommender.files import replacing
from recommender.inference.served import ServedModel
from recommender.models.neural.curvature import CurvatureSums
from recommender.models.neural.family import NeuralFamily
from recommender.models.neural.serving import ServedWeights, load_network
from recommender.store import layout
from recommender.store.version_data import VersionData
from recommender.store.vocabulary import Vocabulary
from training.prepared import PreparedData

# Names of extra tensors in the curvature file, which also has one matrix per table. They cannot
# collide, because no table's name starts with a zero byte.
_ITEM_VECTORS = "\x00item vectors"
_USER_SAMPLE = "\x00user sample"
_SAMPLED_USERS = 256
_EXAMPLES_AT_ONCE = 2048


class FullModel:
    """An uncompressed network that is served from its memory-mapped fp32 weights."""

    def __init__(
        self,
        family: NeuralFamily,
        data: VersionData,
        folder: Path,
        scratch: Path,
        prepared: PreparedData,
    ) -> None:
        """Open the component in `folder`.

        The first export measures the curvature on `prepared`, and later ones read it from `folder`.
        Other derived files are cached in `scratch`, so that reopening is cheap.
        """
        self._scratch = scratch
        self._prepared = prepared
        self.family = family
        self.data = data
        self.folder = folder
        self._vocabulary = Vocabulary(folder / layout.VOCABULARY)
        tables, lookup = self._open_tables(scratch)
        self.weights = ServedWeights(lookup, load_network(folder, family.new_network()))

        if not (folder / layout.CURVATURE).exists():
            self._measure_curvature(prepared.shard_file("train", 0))
        self._curvature = TensorFile(folder / layout.CURVATURE)
        self.tables = [replace(table, hessian=self._curvature[table.name]) for table in tables]

        self.item_vectors: FullTable | None = None
        if family.item_vector_dim is not None:
            self.item_vectors = self._compute_item_vectors(family.item_vector_dim, scratch)
            as_bytes = self.item_vectors.weights.view(np.uint8)
            self.weights = replace(self.weights, item_vectors=QuantizedVectors(as_bytes, 32))

    def __reduce__(self) -> tuple[object, ...]:
        return FullModel, (self.family, self.data, self.folder, self._scratch, self._prepared)

    def served(self) -> ServedModel:
        """Return the component with its fp32 weights."""
        return self._serve(self.weights, self.data, self.served)

    def compressed(self, tables: Path, item_vectors: Path | None, bits: int) -> ServedModel:
        """Return the component with a compression trial's files. `bits` is for the item vectors."""
        vectors = QuantizedVectors(TensorFile(item_vectors)["rows"], bits) if item_vectors else None
        weights = ServedWeights(QuantizedTables.open(tables), self.weights.network, vectors)
        return self._serve(weights, self.data, partial(self.compressed, tables, item_vectors, bits))

    def parts_alone(self) -> dict[str, ServedModel]:
        """Return the network alone and the linear part alone, by name, if the model mixes them."""
        shares = {"network": 0.0, "linear": 1.0} if self.family.has_fixed_weights else {}
        return {name: self._mixed(share) for name, share in shares.items()}

    def _mixed(self, linear_share: float) -> ServedModel:
        schema = self.data.schema
        schema = schema.calibrated([Calibration(linear_share)] * len(schema.targets))
        return self._serve(
            self.weights, replace(self.data, schema=schema), partial(self._mixed, linear_share)
        )

    def _serve(
        self, weights: ServedWeights, data: VersionData, reopen: Callable[[], ServedModel]
    ) -> ServedModel:
        name = self.family.name
        return ServedModel(
            data, {name: self.family.serve(weights, data)}, {name: self.family}, reopen
        )

    @property
    def sample_of_users(self) -> np.ndarray:
        """A sample of real user vectors, [users, dim], for tuning an index of the item vectors."""
        return self._curvature[_USER_SAMPLE]

    def _open_tables(self, scratch: Path) -> tuple[list[FullTable], QuantizedTables]:
        file = TensorFile(self.folder / layout.WEIGHTS)
        tensors = {note["table"]: TablePiece.from_note(note).tensor_name(0) for note in file.notes}
        tables = []
        for name, dim in self.family.table_dims.items():
            keys = self._vocabulary.keys(name)
            counts = self._vocabulary.counts(name)
            tables.append(FullTable(name, keys, counts, file[tensors[name]], np.eye(dim)))
        starts = {name: file.starts[tensor] for name, tensor in tensors.items()}
        maps = scratch / "fp32-maps"
        if not maps.exists():
            with replacing(maps) as unfinished:
                write_full_maps(unfinished, tables)
        return tables, QuantizedTables.uncompressed(tables, file.raw, starts, maps)

    def _measure_curvature(self, shard: Path) -> None:
        """Measure and save a Hessian H of the loss for each table.

        H is scaled so that a change e to a row with count c adds c * e'He / 2 to the mean loss.
        """
        family = self.family
        # The shards are shuffled, so the first examples are a fair sample.
        sample = family.example_type.load(shard).slice(0, family.curvature_examples)
        sums = CurvatureSums()
        for start in range(0, sample.size, _EXAMPLES_AT_ONCE):
            examples = sample.slice(start, start + _EXAMPLES_AT_ONCE)
            keys = self._vocabulary.with_keys(examples.bags, family.slots)
            family.add_curvature(sums, self.weights, self.data, replace(examples, bags=keys))

        tensors = {
            table: matrix / sample.size / max(1, self._vocabulary.counts(table).sum())
            for table, matrix in sums.by_table.items()
        }
        if sums.queries:
            users = np.concatenate(sums.queries)
            tensors[_ITEM_VECTORS] = users.T.astype(np.float64) @ users / sample.size
            tensors[_USER_SAMPLE] = users[:_SAMPLED_USERS]
        with replacing(self.folder / layout.CURVATURE, self._scratch) as unfinished:
            save_tensors(unfinished, tensors)

    def _compute_item_vectors(self, dim: int, scratch: Path) -> FullTable:
        """Return the item vectors, computed from the fp32 tables so pruning cannot affect them."""
        catalogue = self.data.catalogue
        assert catalogue is not None
        shape = (len(catalogue), dim)
        path = scratch / "items"
        if not path.exists():
            with replacing(path) as unfinished:
                vectors = TensorFile.create(unfinished, {"vectors": (np.float32, shape)})["vectors"]
                for rows in chunks(*shape):
                    positions = np.arange(rows.start, rows.stop)
                    vectors[rows] = self.family.item_vectors(self.weights, self.data, positions)
        vectors = TensorFile(path)["vectors"]
        counts = catalogue.train_counts
        hessian = self._curvature[_ITEM_VECTORS] / counts.sum()
        name = f"{self.data.schema.item}.vectors"
        return FullTable(name, catalogue.keys, counts, vectors, hessian)
