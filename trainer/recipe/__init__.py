"""The recipe: its keys, and reading and writing it. Nothing here imports torch."""
