"""A causal transformer over a user's items, in the manner of SASRec."""
