"""Compresses trained tables into a small file: pruning, quantization and the id remap."""
