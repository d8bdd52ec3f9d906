"""What scores an answer, as a reward or as a metric: built in, or the user's own. Nothing here imports torch."""
