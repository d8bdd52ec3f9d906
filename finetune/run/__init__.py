"""The run folder: one file here for each thing that is stored in it."""
