"""Where a job's heavy work runs: in the job's own process, or on Ray."""
