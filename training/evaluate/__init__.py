"""Metrics on held-out rows, computed with the same classes that serve requests."""
