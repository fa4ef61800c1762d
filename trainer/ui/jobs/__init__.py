"""Commands in processes of their own, which queue for a card with or without a server."""
