"""Using a saved model: load it, prompt it, and read what it writes."""
