"""The job file: its keys, its loader and its error messages."""
