"""`shardrec tune`: trials of one job on data that is prepared once. Start at run.py."""
