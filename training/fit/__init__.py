"""Fitting a model: the loop that each worker runs, or one call for a closed-form family."""
