"""Copies a home or one version: backups, restores, the move to a bucket, and `models copy`."""
