"""Users' interactions with items."""
