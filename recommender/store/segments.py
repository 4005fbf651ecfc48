"""Segments: the users or events that share one value of a context feature, such as a country."""

import numpy as np

from embeddings.bags import Bags
from embeddings.keys import MISSING_KEY, mix
from recommender.data.rows import EncodedRows
from recommender.features.encoder import Feature
from recommender.features.encoding import encode
from recommender.features.schema import Schema
from recommender.log.histories import UserHistories
from recommender.store.version_data import VersionData


def segment_features(schema: Schema) -> dict[int, Feature]:
    """Return the features whose values define segments, keyed by the salt for their hashes."""
    return {
        salt: feature
        for salt, feature in enumerate(schema.context_features)
        if feature.name != schema.user and feature.value_kind in ("id", "list")
    }


def segments_of(schema: Schema, context: EncodedRows) -> Bags:
    """Return for each row the keys of the segments that it is in."""
    context = context.filled_out()
    segments = Bags.empty(context.size)
    for salt, feature in segment_features(schema).items():
        values = context.bags[feature.name]
        values = values.where(values.ids != MISSING_KEY)
        segments = segments.joined(values.with_ids(mix(values.ids, salt).view(np.int64)))
    return segments


def segments_of_events(data: VersionData, user_keys: np.ndarray, histories: UserHistories) -> Bags:
    """Return the segment keys of each positive event, from its context and its user's fields."""
    schema, owners = data.schema, histories.events.items.owners
    features = list(segment_features(schema).values())
    if not features or schema.has_label:
        return Bags.empty(len(owners))
    rows = encode(schema, features, data.join(data.user_frame(user_keys))).filled_out().take(owners)
    own_values = histories.filled_contexts()[histories.is_positive]
    for name, keys in zip(schema.events.context_columns, own_values.T, strict=True):
        rows.bags[name] = Bags(np.where(keys == MISSING_KEY, rows.bags[name].ids, keys))
    return segments_of(schema, rows)


def with_last_context(
    schema: Schema,
    context: EncodedRows,
    histories: UserHistories,
    user_of_row: np.ndarray | None = None,
) -> EncodedRows:
    """Return the context rows, with missing values filled from each user's last event."""
    names, lengths = schema.events.context_columns, histories.entries.lengths
    if schema.has_label or not (names and lengths.any()):
        return context
    context = context.filled_out()
    last_values = histories.filled_contexts()[lengths.cumsum() - 1]
    last_values[lengths == 0] = MISSING_KEY
    if user_of_row is not None:
        last_values = last_values[user_of_row]
    for name, last in zip(names, last_values.T, strict=True):
        given = context.bags[name].ids
        context.bags[name] = Bags(np.where(given == MISSING_KEY, last, given))
    return context
