"""Compresses a trained network's fp32 weights, and assembles a version's files."""
