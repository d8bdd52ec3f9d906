"""Load, quantize, adapt, attend, score, save. The only package that casts."""
