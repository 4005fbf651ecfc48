"""Item-to-item weights in closed form: EASE, and a ridge from recent items to the next."""
