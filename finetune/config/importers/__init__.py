"""Other tools' configs as recipes: one file for each tool, and `convert.py` as the way in."""
