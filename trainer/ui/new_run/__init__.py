"""The screen on which a run is set up. The recipe's text is its only state: the form reads it and edits it."""
