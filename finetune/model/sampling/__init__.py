"""Text from the very model that trains: `sampler.py` is the way in."""
