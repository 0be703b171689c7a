"""What completes a cart. Every model of items that is trained on data with baskets is saved with one."""

from collections.abc import Mapping

import numpy as np
import torch

from dist_rec.core.errors import DistRecError
from dist_rec.core.ragged import Ragged
from dist_rec.data.interactions.basket_table import baskets_of
from dist_rec.data.interactions.histories import Histories
from dist_rec.data.interactions.targets import Targets
from dist_rec.models.basket_index import BasketIndex
from dist_rec.models.bundle import Bundle
from dist_rec.models.cart_features import FEATURES, CartConstants, CartFeatures
from dist_rec.nn.reranker import Reranker
from dist_rec.search.ranking import Mask, Ranking
from dist_rec.search.selection import best_listed

NO_BASKETS = Ragged.empty(0)
_MOST_OWN_ROWS = 5000  # the newest of a customer's


class BasketModel:
    """It is counts and a small network, and needs no learned vectors. Threads may share it."""

    def __init__(self, index: BasketIndex, unit: str, constants: CartConstants, reranker: Reranker) -> None:
        self.index = index
        self.unit = unit
        self.constants = constants
        self.reranker = reranker
        self._folded = reranker.folded()

    @classmethod
    def of(cls, bundle: Bundle) -> "BasketModel":
        require_baskets(bundle)
        return cls.stored_in(
            bundle.stored("baskets"), bundle.stored("baskets/catalogue"), bundle.manifest["baskets"]
        )

    @classmethod
    def stored_in(
        cls, arrays: Mapping[str, np.ndarray], catalogue: Mapping[str, np.ndarray], unit: str
    ) -> "BasketModel":
        reranker = blank_reranker()
        reranker.load_state_dict({name: torch.tensor(one) for name, one in _part(arrays, "reranker").items()})
        constants = CartConstants(**{name: one.tolist() for name, one in _part(arrays, "constants").items()})
        return cls(BasketIndex(arrays, catalogue), unit, constants, reranker)

    def own_baskets(self, log: Histories, targets: Targets) -> Ragged:
        """Return the baskets of the one user of `log`, oldest first."""
        rows = np.flatnonzero(targets.is_hit(log))[-_MOST_OWN_ROWS:]
        return baskets_of(log, rows, self.unit).items

    def read(self, cart: np.ndarray, own: Ragged = NO_BASKETS) -> CartFeatures:
        """Neither the order of the cart nor a repeated line changes anything."""
        return CartFeatures(self.index, self.constants, np.unique(cart), own)

    def search(self, cart: CartFeatures, k: int, excluded: np.ndarray, allowed: Mask = None) -> Ranking:
        """Return the one list of a cart."""
        items = cart.candidates(k, excluded, allowed)
        return best_listed(Ragged.from_arrays([items]), self._folded(*cart.describe(items)), k)


def require_baskets(bundle: Bundle) -> None:
    if "baskets" not in bundle.manifest:
        raise DistRecError(
            "this model does not know what is bought together: it needs a training or an update on rows that "
            "share a basket_id, a session_id, or a user and a time. For items that suit a history or are "
            "like an item, use recommend_new or similar_items"
        )


def blank_reranker() -> Reranker:
    """It changes no score, and making it changes no caller's random numbers."""
    with torch.random.fork_rng([]):
        torch.default_generator.manual_seed(0)
        return Reranker(FEATURES)


def scoring_arrays(reranker: Reranker) -> dict[str, np.ndarray]:
    """Return what is stored beside the index: the network's weights, and today's constants."""
    arrays = {name: weight.numpy() for name, weight in reranker.state_dict(prefix="reranker.").items()}
    return arrays | {f"constants.{name}": np.array(one) for name, one in CartConstants()._asdict().items()}


def _part(arrays: Mapping[str, np.ndarray], name: str) -> dict[str, np.ndarray]:
    return {key.partition(".")[2]: arrays[key] for key in arrays if key.startswith(f"{name}.")}
