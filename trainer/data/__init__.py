"""Pictures and captions, from people's folders to the rows of each step. Nothing here imports torch."""
