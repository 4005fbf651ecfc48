"""Embedding tables, from id keys to int-nbit lookups. Internal to shardrec."""
