"""Sharded datasets, and executors that process them on a cluster."""
