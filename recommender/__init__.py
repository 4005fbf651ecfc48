"""The model code that training and serving share. Internal to shardrec."""
