"""The REST API, job queue, model registry and command line. Internal to shardrec."""

import os

# OpenMP and OpenBLAS read these variables when they load, and every shardrec process imports this
# package first. An idle thread spins for about 0.1 ms, enough to span the gap between two
# operators, and then sleeps. The default spin of several milliseconds makes a job ten times slower
# on a busy machine.
if "OMP_WAIT_POLICY" not in os.environ:
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # idle threads spin for 2**16 cycles
