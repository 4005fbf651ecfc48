"""A refitted version's model from before its refit, which it keeps to be compared with later ones.

The served model has learnt the newest rows, which are those that the next job validates on. This
one has not. It shares the version's side tables and histories.
"""

import json
from pathlib import Path

from recommender.store import layout
from recommender.store.formats import FORMAT_VERSION, StoredSchema
from recommender.store.upgrade import upgrade

_SCHEMA = "schema.json"


def read_schema(version: Path) -> StoredSchema | None:
    """Return None for a version that has no such model."""
    path = version / layout.VALIDATED / _SCHEMA
    if not path.exists():
        return None
    return StoredSchema.model_validate(upgrade(json.loads(path.read_bytes()))["data"])


def write_schema(version: Path, schema: StoredSchema) -> None:
    document = {"format_version": FORMAT_VERSION, "data": schema.model_dump(mode="json")}
    (version / layout.VALIDATED / _SCHEMA).write_text(json.dumps(document))
