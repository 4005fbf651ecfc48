"""Trains a network: the loop that each worker runs, its schedule and its checkpoints."""
