"""Baselines that rank articles."""
