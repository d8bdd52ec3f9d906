"""Bytes to cells and records, with their lines. Nothing here knows what a column means."""
