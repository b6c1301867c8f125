"""The interface to a batch scheduler, and its two forms for Slurm."""
