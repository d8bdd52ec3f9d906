"""Start the ranks, watch them, and explain how they ended."""
