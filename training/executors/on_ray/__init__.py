"""The Ray executor: an embedded Ray or a cluster, and Ray Train's workers."""
