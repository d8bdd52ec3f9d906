"""Hardware, precision, memory and strategy: plain data in, plain data out."""
