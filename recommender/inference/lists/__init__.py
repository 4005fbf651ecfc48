"""The routes that answer with a list of items. Start at `recommend.py`."""
