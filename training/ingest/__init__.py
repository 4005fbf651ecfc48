"""Reads a job's sources once, into typed Parquet partitions. Start at `run.py`."""
