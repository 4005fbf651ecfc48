"""The REST API, job queue, model registry and command line. Internal to shardrec."""

import os

# Idle threads sleep, and do not spin. Beside other work, spinning makes a job ten times slower.
# The libraries read these as they are loaded, and every process of ours starts in this package.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
os.environ.setdefault("OPENBLAS_THREAD_TIMEOUT", "16")  # they spin for 2 to this power cycles
