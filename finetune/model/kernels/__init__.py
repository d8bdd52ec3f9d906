"""Fast ways to compute parts of a model, each with the plain way that it must agree with. See `registry.py`."""
