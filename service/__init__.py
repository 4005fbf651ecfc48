"""The REST API, job queue, model registry and command line. Internal to shardrec."""
