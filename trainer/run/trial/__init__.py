"""Proving the tuned path on the device at hand, before the first update."""
