"""Online results: which lists were served, and what came of them. Start at `results.py`."""
