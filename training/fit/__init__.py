"""Training on Ray workers."""
