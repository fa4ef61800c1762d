"""Opening a model: its family, and its weights and tokenizers when they are needed."""
