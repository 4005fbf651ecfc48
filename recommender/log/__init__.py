"""The event log: stored, live and request events, read as of a time."""
