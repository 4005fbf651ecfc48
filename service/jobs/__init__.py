"""The durable queue, and the process that each job runs in."""
