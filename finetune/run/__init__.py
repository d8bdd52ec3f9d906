"""The run folder, its checkpoints and its report, and what the parent and its ranks tell each other."""
