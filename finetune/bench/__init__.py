"""Throughput, memory traces and baselines."""
