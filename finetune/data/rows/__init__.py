"""Files to rows, and rows to texts and conversations."""
