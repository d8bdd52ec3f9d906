"""A tuned model at work: loaded, asked and scored."""
