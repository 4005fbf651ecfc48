"""Stored versions, their live pointers, and the versions that a process has loaded."""
