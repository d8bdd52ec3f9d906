"""Load, quantize, merge and write weights."""
