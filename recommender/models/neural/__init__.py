"""Code shared by all families that have embedding tables and a network."""
