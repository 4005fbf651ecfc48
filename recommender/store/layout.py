"""The files of a version. Changing one of these, or what it holds, needs a new format_version."""

TABLES = "tables.safetensors"
NETWORK = "network.safetensors"
VECTORS = "items.safetensors"
CATALOGUE = "catalogue.parquet"
USERS = "users.parquet"
HISTORIES = "histories.safetensors"

WEIGHTS = "source/weights.safetensors"
DENSE_STATE = "source/dense-state.safetensors"
VOCABULARY = "source/vocabulary.safetensors"
CURVATURE = "source/curvature.safetensors"
RECORD = "source/record.json"


def side(number: int) -> str:
    return f"side-{number}.parquet"


def held_out(part: str) -> str:
    return f"source/{part}"
