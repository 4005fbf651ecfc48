"""A version with the live log laid over it. Start at `overlay.py`."""
