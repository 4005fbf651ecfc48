"""The REST API, job queue, model registry and command line. Internal to shardrec."""

import os

# The libraries read these as they are loaded, and every process of ours starts in this package.
# An idle thread spins for about 0.1 ms, which bridges two operators, and then sleeps. The default
# is milliseconds, which beside other work makes a job ten times slower.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # they spin for 2 to this power cycles
