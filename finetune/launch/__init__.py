"""What the parent process does: prepare a job, start its ranks and watch them."""
