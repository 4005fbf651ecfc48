"""Recognises data files by their names, because a server's data root may be a whole project.

Content is no guide: a file of secrets or settings can be parsed as a table too.
"""

import re
from pathlib import PurePath

DATA_SUFFIXES = {
    *(".csv", ".tsv", ".tab", ".psv", ".txt", ".dat", ".data", ".json", ".jsonl", ".ndjson"),
    *(".parquet", ".parq", ".pq", ".feather", ".arrow", ".arrows", ".ipc"),
    *(".xls", ".xlsx", ".xlsm", ".xlsb", ".ods", ".zip", ".tar", ".tgz"),
    *(".inter", ".item", ".user"),  # RecBole's and MovieLens's
}
_COMPRESSED = re.compile(r"\.(gz|gzip|zst|zstd|bz2|xz)$")
_SHARD = re.compile(r"part-[\w-]+|\d[\d_-]*(part_\d+)?")  # as Spark, Hive and Redshift name theirs
_SECRET = re.compile(
    r"(^|.*[-_.])(secrets?|credentials?|passwords?|service.?account|(api|access).?keys?)\.\w+"
)
_SETTINGS = re.compile(
    r"((.*[-_.])?(requirements|constraints|config|settings|secrets?|tokens?|keys?)([-_.].*)?"
    r"|appsettings.*|tsconfig.*|package(-lock)?|composer|cmakelists)\.(txt|json)"
)


def is_data_name(path: PurePath) -> bool:
    name = _COMPRESSED.sub("", path.name.lower())
    is_compressed = len(name) < len(path.name)
    suffix = PurePath(name).suffix
    if _SECRET.fullmatch(name) or _SETTINGS.fullmatch(name):
        return False
    return suffix in DATA_SUFFIXES or (
        not suffix and (is_compressed or bool(_SHARD.fullmatch(name)))
    )
