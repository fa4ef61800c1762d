"""Running the engine on fake tensors, and counting what it holds and does."""
