"""The typed schema, and how recipes and overrides compose into it."""
