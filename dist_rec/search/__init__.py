"""Indexes and top-k. Nothing here knows of users or rules."""
