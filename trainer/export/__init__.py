"""Writing trained weights for other programs."""
