"""What the parent and its ranks tell each other: the job one way, and events the other."""
