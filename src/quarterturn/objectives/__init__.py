"""Views and label-free losses, for training and adaptation alike."""
