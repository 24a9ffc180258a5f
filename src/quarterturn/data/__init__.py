"""Files to uint8 pixels, labels and class names."""
