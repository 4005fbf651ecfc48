"""The `auto` model: candidates from several sources, ordered by a small learned ranker."""
