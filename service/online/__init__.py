"""Online results: the lists served, and the events that they led to. Start at `results.py`."""
