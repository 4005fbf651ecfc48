"""The calls that return a list of items. Start at `recommend.py`."""
