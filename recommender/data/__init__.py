"""Values in memory, from raw text to encoded rows."""
