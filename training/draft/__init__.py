"""Writes a job file from a look at the data."""
