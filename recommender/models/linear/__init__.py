"""Closed-form item-to-item models: EASE, and ridge regression from recent items to the next."""
