"""Preparing the rows of users and items."""
