"""The local page. It shows files and starts the ordinary commands, and holds no training logic."""
