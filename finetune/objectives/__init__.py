"""What a run optimizes: one file for each objective. `base.py` has the interface."""
