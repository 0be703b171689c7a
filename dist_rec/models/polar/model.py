"""POLAR as published."""

from dist_rec.models.polar.network import MatchingNetwork


class Polar(MatchingNetwork):
    """The matching network, trained and served on its own."""
