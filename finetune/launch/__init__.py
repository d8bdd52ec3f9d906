"""Start a prepared job and watch it: here, as a sweep, or through SLURM."""
