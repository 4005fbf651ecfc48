"""The live log of events and item and user changes: its storage, its writers and its readers."""
