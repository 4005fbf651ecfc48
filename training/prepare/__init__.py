"""From chunks of a log to vocabularies, histories and shuffled shards."""
