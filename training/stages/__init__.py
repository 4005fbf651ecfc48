"""The stages between the ingested log and a finished version. `pipeline.py` calls them."""
