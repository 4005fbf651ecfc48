"""Job files for the benchmark protocols, and generated logs."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.bench import Json
from benchmarks.protocols import CENSUS_NUMBERS, PARTS

NETWORK_ALONE = {"linear": False}  # the peers have no linear part
_FEATURES: dict[str, Json] = {
    "ml1m-click": {"genres": "ids"} | dict.fromkeys(("gender", "age", "occupation", "year"), "id"),
    "small-click": {"genres": "ids"},
    "criteo-click": {f"n{n}": "number" for n in range(13)} | {f"c{n}": "id" for n in range(26)},
    "census-income": {f"n{n}": "number" for n in CENSUS_NUMBERS}
    | {f"c{n}": "id" for n in range(41) if n not in (*CENSUS_NUMBERS, 7, 24)}
    | {"marital": "id"},
}


def protocol_job(folder: Path, **more: object) -> Json:
    """Return the job for a protocol's split, with default settings except for `more`."""
    protocol = folder.parent.name
    job: Json = {
        "name": f"{protocol}-{folder.name}",
        "data": {p: folder / f"{p}.csv" for p in PARTS},
    }
    if protocol not in ("criteo-click", "census-income"):
        job |= {"user": "user", "item": "item"}
    if protocol in _FEATURES:
        return job | {"task": "binary", "label": "label", "features": _FEATURES[protocol]} | more
    return job | {"task": "retrieval"} | more


def click_job(folder: Path) -> Json:
    return protocol_job(folder, model=NETWORK_ALONE, export={"bits": 8, "keep": 1})


def zipf(random: np.random.Generator, ids: int, size: int, power: float = 1.05) -> np.ndarray:
    odds = np.arange(1, ids + 1) ** -power
    return (odds.cumsum() / odds.sum())[:-1].searchsorted(random.random(size))


def generate(
    folder: Path,
    tables: int,
    ids: int,
    rows: int,
    every_id: bool = False,
    seed: int = 0,
    files: int = 1,
) -> Json:
    """Write a synthetic click log, and return a job for it.

    Ids follow a Zipf distribution, and a label's logit is the sum of a random effect for each id.
    With `every_id`, the first rows contain each id once, so that the tables have their full size.
    """
    names = [f"c{number}" for number in range(tables)]
    if not (folder / "_done").exists():
        folder.mkdir(parents=True, exist_ok=True)
        random = np.random.default_rng(seed)
        effects = random.standard_normal((tables, ids), np.float32) * 1.5 / tables**0.5
        for number in range(files):
            drawn = np.stack([zipf(random, ids, rows // files) for _ in names])
            if every_id and not number:
                drawn[:, :ids] = [random.permutation(ids) for _ in names]
            logits = np.take_along_axis(effects, drawn, 1).sum(axis=0)
            label = random.random(len(logits)) < 1 / (1 + np.exp(-logits))
            columns = dict(zip(names, drawn, strict=True)) | {"label": label.astype(np.int8)}
            # This column keeps rows with equal ids from all landing on one side of the split.
            columns["row"] = np.arange(len(label)) % 1000
            pq.write_table(pa.table(columns), folder / f"{number}.parquet")
        (folder / "_done").touch()
    job = {"name": folder.name, "task": "binary", "data": {"train": folder}, "label": "label"}
    return job | {"features": dict.fromkeys(names, "id"), "model": NETWORK_ALONE}
