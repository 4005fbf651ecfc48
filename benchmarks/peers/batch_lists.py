"""Times `implicit`'s top ten for every user of a log, excluding the items they interacted with.

batch_lists.py LOG DIM
"""

import offline  # noqa: F401  # isort: skip

import json
import sys
import time

import numpy as np
import pandas as pd
from implicit.als import AlternatingLeastSquares
from scipy.sparse import csr_matrix
from threadpoolctl import threadpool_limits

log = pd.read_parquet(sys.argv[1])
had = csr_matrix((np.ones(len(log), np.float32), (log.user, log.item)))
with threadpool_limits(1, "blas"):  # as its authors advise: it runs its own threads
    model = AlternatingLeastSquares(int(sys.argv[2]), iterations=1, random_state=0)
    model.fit(had, show_progress=False)

seconds = {}
for blas_threads in (1, None):
    with threadpool_limits(blas_threads, "blas"):
        started = time.perf_counter()
        model.recommend(np.arange(had.shape[0]), had, N=10)
        seconds[blas_threads] = time.perf_counter() - started
print(json.dumps({"seconds": min(seconds.values())}))
