"""Serving inside a Slurm job: each node's task, and reaching it from the login node."""
