"""Answers requests from a version: predict, recommend, explain and lookup."""
