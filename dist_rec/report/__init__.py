"""What a saved model does and why: explanations, and the figures of a report."""
