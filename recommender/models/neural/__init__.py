"""What all families with embedding tables and a network share."""
