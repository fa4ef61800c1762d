"""A run's folder: who owns each file, its record, checkpoints, and what makes a run this run."""
