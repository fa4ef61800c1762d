"""Knowing before launch what a run needs, and choosing how it fits."""
