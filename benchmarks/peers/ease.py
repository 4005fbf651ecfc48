"""A minimal baseline script: it reads a log, fits EASE and saves the weights.

ease.py LOG OUTPUT
"""

import json
import sys
import time

import numpy as np
import pandas as pd
from scipy.sparse import csr_matrix

_PENALTY = 300  # the best on ML-1M of those in `factorizers.py`

log = pd.read_csv(sys.argv[1], dtype=str)
users, _ = pd.factorize(log.user)
items, ids = pd.factorize(log.item)
had = csr_matrix((np.ones(len(log), np.float32), (users, items)))
started = time.perf_counter()
inverse = np.linalg.inv((had.T @ had).toarray() + _PENALTY * np.eye(len(ids), dtype=np.float32))
weights = inverse / -np.diag(inverse)
np.fill_diagonal(weights, 0)
seconds = time.perf_counter() - started
np.savez(sys.argv[2], weights=weights, ids=ids.to_numpy(str))
print(json.dumps({"items": len(ids), "seconds": seconds}))
