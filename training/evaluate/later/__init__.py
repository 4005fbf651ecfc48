"""`shardrec evaluate`: compares stored versions and baselines on newer data. Start at `run.py`."""
