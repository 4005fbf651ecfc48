"""The event log: stored events, live events and those in a request, as of a given time."""
