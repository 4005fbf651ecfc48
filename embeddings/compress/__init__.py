"""Trained tables to a small file: pruning, quantizing and the id remap."""
