"""`tafa_rank` is the ranking network on its own. docs/tafa_rank.md gives the formulas."""

from dist_rec.models.tafa_next.network import RankingNetwork


class TafaRank(RankingNetwork):
    serving_keys = ("popularity", "new_items")
