"""The New run screen."""
