"""Users' files to checked tables."""
