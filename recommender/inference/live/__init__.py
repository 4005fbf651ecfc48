"""A version with the live log's changes applied on top. Start at `overlay.py`."""
