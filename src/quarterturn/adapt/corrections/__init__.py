"""Corrections to the pictures themselves, and the watch that decides when they are needed."""
