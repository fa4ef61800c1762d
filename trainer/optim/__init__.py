"""The optimizers, over flat runs of weights."""
