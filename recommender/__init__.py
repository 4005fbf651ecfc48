"""What a model is, shared by training and serving. Internal to shardrec."""
