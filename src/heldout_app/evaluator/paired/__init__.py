"""The paired test: whether one model is better than another on the same items."""
