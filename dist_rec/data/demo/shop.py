"""A generated shop: a log of events with planted tastes, and its catalogue."""

import numpy as np
import pyarrow as pa

_DEPARTMENTS = {
    "camping": "tent lantern stove hammock compass",
    "coffee": "grinder kettle dripper beans cafetiere",
    "cycling": "helmet saddle pump pannier pedals",
    "garden": "trowel planter shears hose seeds",
    "baking": "whisk tin sieve scales spatula",
    "painting": "easel brushes canvas palette gouache",
    "running": "trainers socks vest bottle headlamp",
    "audio": "turntable speaker headphones amplifier cable",
    "sewing": "needles thread scissors pattern bobbins",
    "fishing": "rod reel lures net waders",
}
_BRANDS = ["Alder", "Birch", "Cedar", "Hazel", "Larch", "Rowan"]
_STYLES = ["compact", "classic", "sturdy", "light", "deluxe", "folding", "everyday", "travel"]
_START = 1_704_067_200  # 2024-01-01
_DAY = 86_400
_DAYS = 366
_LAST_LAUNCH = 420  # so that a few products have no rows yet
_PURPOSEFUL_VISITS = 0.25  # the others are idle browsing
_EVENTS = pa.schema(
    {"user_id": pa.string(), "item_id": pa.string(), "event": pa.string(), "timestamp": pa.int64()}
)


def shop_catalogue(products_per_department: int = 40, seed: int = 0) -> pa.Table:
    """Most products are on sale from the start, and the others are launched during the year or after it."""
    rng = np.random.default_rng([seed, 0])
    rows = []
    for department, nouns in _DEPARTMENTS.items():
        for number in range(products_per_department):
            brand, style, noun = (rng.choice(pool) for pool in (_BRANDS, _STYLES, nouns.split()))
            launch = int(rng.integers(_LAST_LAUNCH)) if number % 5 == 4 else 0
            rows.append(
                {
                    "item_id": f"{department}-{number:02d}",
                    "title": f"{brand} {style} {noun}",
                    "category": department,
                    "brand": str(brand),
                    "price": round(float(rng.lognormal(3.2, 0.8)), 2),
                    "launched": str(np.datetime64("2024-01-01") + launch),
                }
            )
    return pa.Table.from_pylist(rows)


def shop_events(shoppers: int = 1500, products_per_department: int = 40, seed: int = 0) -> pa.Table:
    """Each shopper buys in two departments, and most often of one brand.

    Most visits are idle: to whatever is advertised, or to some other department. They leave views, often
    repeated, and now and then a dislike. A purposeful visit may end in a cart and a purchase.
    """
    catalogue, rng = shop_catalogue(products_per_department, seed), np.random.default_rng([seed, 1])
    ids, departments, brands = (catalogue[name].to_numpy() for name in ("item_id", "category", "brand"))
    launches = (
        catalogue["launched"].to_numpy().astype("datetime64[D]") - np.datetime64("2024-01-01")
    ).astype(int)
    quality, advertised = rng.lognormal(0, 0.7, (2, len(ids)))
    rows = []

    def choose(appeal: np.ndarray, day: int) -> int:
        chances = np.cumsum(appeal * (launches <= day))
        return int(np.searchsorted(chances, rng.random() * chances[-1], "right"))

    for shopper in range(shoppers):
        first, second, curiosity = rng.choice(list(_DEPARTMENTS), 3, replace=False)
        suits = (departments == first) | (departments == second)
        wants = quality * np.where(suits, 1, 0.01) * np.where(brands == rng.choice(_BRANDS), 4, 1)
        browses = advertised * np.where(departments == curiosity, 6, 1)
        for day in rng.integers(_DAYS, size=8 + rng.poisson(16)).tolist():
            purposeful = rng.random() < _PURPOSEFUL_VISITS
            product = choose(wants if purposeful else browses, day)
            events = ["view"] * int(rng.geometric(0.7))
            if purposeful and rng.random() < 0.7:
                events += ["cart", "purchase"] if rng.random() < 0.7 else ["cart"]
                events += ["view"] if rng.random() < 0.2 else []
            elif not suits[product] and rng.random() < 0.03:
                events += ["dislike"]
            start = _START + day * _DAY + int(rng.integers(_DAY - 3600))
            rows += [
                (f"shopper-{shopper:04d}", ids[product], e, start + 40 * n) for n, e in enumerate(events)
            ]
    return pa.table(list(map(list, zip(*rows, strict=True))), schema=_EVENTS).sort_by("timestamp")
