"""Decides whether a new version replaces the live one. Start at `gate.py`."""
