"""Faster equivalents of plain PyTorch pieces, swapped in from outside."""
