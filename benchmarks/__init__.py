"""The measurements that the docs quote. Run them with `python -m benchmarks DATA [NAME...]`."""
