"""Compressed tables in use: int-nbit lookups, top-k search and the FAISS index."""
