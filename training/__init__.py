"""Files in, bundle out. Internal to shardrec."""
