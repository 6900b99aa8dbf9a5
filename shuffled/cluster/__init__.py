"""Processes that the library starts: child nodes, LocalCluster, and the ranks of a job."""
