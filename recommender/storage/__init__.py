"""Where files are kept: in a folder, or in a bucket with a local cache. Start at base.py."""
