"""One encoder class for each feature type, and the schema that lists a model's features."""
