"""FBGEMM's operators, registered with torch and ready for tensors over read-only arrays."""

import warnings

import fbgemm_gpu  # noqa: F401  (importing it registers the operators)
import torch

# Served tables are read-only mappings, shared between processes. No kernel writes to them.
warnings.filterwarnings("ignore", message="The given NumPy array is not writable")

fbgemm = torch.ops.fbgemm
