"""The model-family interface in `family.py`, and a folder for each family."""
