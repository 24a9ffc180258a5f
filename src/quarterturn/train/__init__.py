"""Joint training and attaching."""
