"""`update`: from a saved model and what is new to its next version."""
