"""A real run: its phases, its loop and its folder."""
