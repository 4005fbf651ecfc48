"""Metrics on held-out rows, measured through the classes that serve."""
