"""The Y-shaped model, its architectures and its files."""
