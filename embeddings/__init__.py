"""Embedding tables: id hashing, sharded training, compression and lookups. Internal to shardrec."""
