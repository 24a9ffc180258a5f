"""Sweeps and paired statistics."""
