"""Baselines that recommend items."""
