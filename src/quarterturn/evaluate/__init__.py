"""Sweeps, paired statistics, gradient alignment and theory."""
