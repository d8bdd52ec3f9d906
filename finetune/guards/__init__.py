"""Checks before, during and after training."""
