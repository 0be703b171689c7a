"""POLAR as published. `layers/matching/` holds its equations, since `polar_hybrid` uses them too."""

from dist_rec.models.layers.matching.network import MatchingNetwork


class Polar(MatchingNetwork):
    """The matching network, trained and served on its own."""
