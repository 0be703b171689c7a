"""Top-K search, and the one home of item filtering."""
