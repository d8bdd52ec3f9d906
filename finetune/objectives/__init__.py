"""What a run optimizes. A file here that declares an objective's traits adds it; `base.py` has the interface."""
