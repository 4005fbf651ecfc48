"""FBGEMM's operators, and the bridge to them from NumPy."""

import warnings

import fbgemm_gpu  # noqa: F401  (importing it registers the operators)
import torch

# Served tables are read-only mappings, shared between processes. No kernel writes to them.
warnings.filterwarnings("ignore", message="The given NumPy array is not writable")

fbgemm = torch.ops.fbgemm
