"""The run folder and what reads it."""
