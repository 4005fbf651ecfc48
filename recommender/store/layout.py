"""The files of a version. Changing one of these, or what it holds, needs a new format_version.

Files in a `source` folder are used only by later exports and warm starts.
"""

MANIFEST = "manifest.json"
SOURCE = "source"

# In the version's own folder, for all of its components.
CATALOGUE = "catalogue.parquet"
USERS = "users.parquet"
VISITORS = "visitors.parquet"  # the keys of each visitor and account, if any have signed in
HISTORIES = "histories.safetensors"
DRIFT = "drift.safetensors"  # only for a model with a label
SIDES = "side-*.parquet"
RECORD = "source/record.json"
VALIDATED = "source/validated"  # the model from before its refit: see `StoredVersion`

# In the folder of a component that has tables and a network.
TABLES = "tables.safetensors"
NETWORK = "network.safetensors"
VECTORS = "items.safetensors"
WEIGHTS = "source/weights.safetensors"
DENSE_STATE = "source/dense-state.safetensors"
VOCABULARY = "source/vocabulary.safetensors"
FIXED_WEIGHTS = "source/fixed-weights.safetensors"
CURVATURE = "source/curvature.safetensors"


def component(name: str) -> str:
    return f"components/{name}"


def side(number: int) -> str:
    return f"side-{number}.parquet"


def held_out(part: str) -> str:
    return f"source/{part}"


def is_for_serving(name: str) -> bool:
    """Return whether serving reads this file. `name` is a path within the version."""
    return SOURCE not in name.split("/")[:-1]


def stays_mapped(name: str) -> bool:
    """Return whether a server may keep this file memory-mapped.

    The network and the drift histograms are copied into memory instead.
    """
    return (
        is_for_serving(name)
        and name.endswith(".safetensors")
        and not name.endswith((NETWORK, DRIFT))
    )
