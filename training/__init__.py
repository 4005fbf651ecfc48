"""Trains a model version from a job's data sources. Internal to shardrec."""
