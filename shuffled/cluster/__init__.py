"""Clusters that the library starts: `LocalCluster`, and the ranks of a job."""
