"""Write the train, valid and test files that shardrec and its peers are measured on."""

import argparse
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

SEEDS = (0, 1, 2)
PARTS = ("train", "valid", "test")
CENSUS_NUMBERS = (0, 5, 16, 17, 18, 30, 39)


def _dat(folder: Path, name: str, columns: list[str]) -> pd.DataFrame:
    path = next(folder.glob(f"{name}.dat*"))
    return pd.read_csv(path, sep="::", names=columns, engine="python", encoding="latin-1")


def ml1m_ratings(data: Path) -> pd.DataFrame:
    return _dat(data / "ml-1m", "ratings", ["user", "item", "rating", "timestamp"])


def ml1m_click(data: Path) -> pd.DataFrame:
    """Return RecBole's click task: ratings of 3 are dropped, and 4 or 5 is a click."""
    ratings = ml1m_ratings(data).query("rating != 3")
    users = _dat(data / "ml-1m", "users", ["user", "gender", "age", "occupation", "zip"])
    movies = _dat(data / "ml-1m", "movies", ["item", "title", "genres"])
    movies["year"] = movies.title.str.extract(r"\((\d{4})\)\s*$")
    log = ratings.merge(users, on="user").merge(movies, on="item")
    log["label"] = (log.rating >= 4).astype(int)
    return log.drop(columns=["rating", "zip", "title"])


def small_click(data: Path) -> pd.DataFrame:
    """Return the task of `ml1m_click` on ml-latest-small, whose movies have a long tail."""
    folder = data / "ml-latest-small"
    log = pd.read_csv(folder / "ratings.csv").query("rating != 3")
    log = log.merge(pd.read_csv(folder / "movies.csv"), on="movieId")
    log["label"] = (log.rating >= 4).astype(int)
    log = log.rename(columns={"userId": "user", "movieId": "item"})
    return log[["user", "item", "genres", "label"]]


def criteo_click(data: Path) -> pd.DataFrame:
    names = ["label", *(f"n{i}" for i in range(13)), *(f"c{i}" for i in range(26))]
    path = data / "criteo-10k" / "train_examples.txt"
    return pd.read_csv(path, sep="\t", names=names, dtype=str, keep_default_na=False)


def census_income(data: Path) -> pd.DataFrame:
    """Return the census rows without sampling weights. Numeric columns' names start with n."""
    names = [f"n{i}" if i in CENSUS_NUMBERS else f"c{i}" for i in range(42)]
    names[7], names[24], names[41] = "marital", "weight", "income"
    path = data / "census-income" / "census-income.test.gz"
    people = pd.read_csv(path, names=names, dtype=str, skipinitialspace=True, keep_default_na=False)
    people["label"] = people.pop("income").str.contains("+", regex=False).astype(int)
    return people.drop(columns="weight")


def ml1m_top10(data: Path) -> pd.DataFrame:
    """Return the ratings of 3 or more, filtered until each user and movie has at least 10."""
    pairs = ml1m_ratings(data).query("rating >= 3")[["user", "item"]]
    while True:
        busy = pairs.groupby("user").item.transform("size") >= 10
        busy &= pairs.groupby("item").user.transform("size") >= 10
        if busy.all():
            return pairs
        pairs = pairs[busy]


def small_top10(data: Path) -> pd.DataFrame:
    """Return every rating of ml-latest-small. A third of its movies have only one."""
    ratings = pd.read_csv(data / "ml-latest-small" / "ratings.csv")
    return pd.DataFrame({"user": ratings.userId, "item": ratings.movieId})


def retail_lines(data: Path) -> pd.DataFrame:
    """Return Online Retail's order lines that have a customer and a positive quantity."""
    files = sorted((data / "online-retail").glob("*.csv*"))
    days = [pd.read_csv(path, dtype={"StockCode": str}) for path in files]
    lines = pd.concat(days, ignore_index=True)
    return lines[lines.CustomerID.notna() & (lines.Quantity > 0)]


def retail_top10(data: Path) -> pd.DataFrame:
    lines = retail_lines(data)
    pairs = pd.DataFrame({"user": lines.CustomerID.astype(int), "item": lines.StockCode})
    return pairs.drop_duplicates()


def split_rows(log: pd.DataFrame, seed: int) -> list[pd.DataFrame]:
    shuffled = log.iloc[np.random.default_rng(seed).permutation(len(log))]
    tenth = len(log) // 10
    return [shuffled[2 * tenth :], shuffled[:tenth], shuffled[tenth : 2 * tenth]]


def split_per_user(log: pd.DataFrame, seed: int) -> list[pd.DataFrame]:
    """Split each user's rows 80/10/10.

    As in RecBole, a short history still gives one row to test and one to validation, provided that
    a row remains for training.
    """
    shuffled = log.iloc[np.random.default_rng(seed).permutation(len(log))]
    place = shuffled.groupby("user").cumcount()
    size = shuffled.groupby("user").item.transform("size")
    test = np.maximum(size // 10, size >= 2)
    valid = np.maximum(size // 10, size >= 3)
    held_out = place < test + valid
    return [shuffled[~held_out], shuffled[held_out & (place >= test)], shuffled[place < test]]


PROTOCOLS: dict[str, Callable[[Path], pd.DataFrame]] = {
    "ml1m-click": ml1m_click,
    "small-click": small_click,
    "criteo-click": criteo_click,
    "census-income": census_income,
    "ml1m-top10": ml1m_top10,
    "retail-top10": retail_top10,
    "small-top10": small_top10,
}


def prepare(name: str, data: Path, work: Path, seeds: Sequence[int] = SEEDS) -> list[Path]:
    """Return one folder per seed, with train.csv, valid.csv and test.csv. Write them if needed."""
    folders = [work / name / f"seed{seed}" for seed in seeds]
    if not (folders[-1] / "test.csv").exists():
        log = PROTOCOLS[name](data).reset_index(drop=True)
        split = split_per_user if name.endswith("top10") else split_rows
        for seed, folder in zip(seeds, folders, strict=True):
            folder.mkdir(parents=True, exist_ok=True)
            for part, rows in zip(PARTS, split(log, seed), strict=True):
                rows.to_csv(folder / f"{part}.csv", index=False)
    return folders


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder that holds the data sets")
    parser.add_argument("work", type=Path, help="where to write the splits")
    arguments = parser.parse_args()
    for protocol in PROTOCOLS:
        print(*prepare(protocol, arguments.data, arguments.work), sep="\n")
