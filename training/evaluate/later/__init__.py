"""`shardrec evaluate`: stored versions and the baselines, on later rows. Start at `run.py`."""
