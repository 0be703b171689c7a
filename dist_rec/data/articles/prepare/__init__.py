"""Preparing articles and their judged lists."""
