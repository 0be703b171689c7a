"""Text-aware recommenders, trained on a laptop or a GPU cluster."""
