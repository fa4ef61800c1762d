"""Captions and pictures, encoded once and kept on disk."""
