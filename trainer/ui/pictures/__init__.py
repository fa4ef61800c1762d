"""The Pictures screen."""
