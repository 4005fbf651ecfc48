"""Serving from compressed tables: int-nbit lookups, top-k search and the FAISS index."""
