"""Records to texts and conversations."""
