"""Checked tables to the prepared format."""
