"""Pixels to shifted pixels: the corruptions and the stream orders."""
