"""The well-known names of events, and what each means."""

from enum import IntEnum
from itertools import product
from typing import NamedTuple


class Action(IntEnum):
    """What an event does to an item, or takes back if its weight is negative."""

    OTHER = 0
    VIEW = 1
    SAVE = 2
    CART = 3
    FOLLOW = 4
    PURCHASE = 5
    OPINION = 6


class Usual(NamedTuple):
    weight: float
    action: Action


# A hyphen joins the words of one name. `_spellings` adds the inflections, and objects such as `product`.
_NAMES = {
    Usual(5, Action.PURCHASE): """purchase buy bought order reorder transaction paid booking order-complete
        complete-order order-place place-order order-confirm order-paid purchase-complete complete-purchase
        checkout-complete complete-checkout complete-payment payment-complete sale sold
        order-create order-fulfill ecommerce-purchase in-app-purchase""",
    Usual(3, Action.CART): """cart basket add-to-cart add-cart cart-add add-to-basket basket-add add-to-bag
        product-added wishlist-product-added-to-cart checkout begin-checkout start-checkout checkout-start
        initiate-checkout checkout-step-view checkout-step-complete add-payment-info payment-info-enter
        add-shipping-info checkout-progress checkout-step checkout-contact-info-submit add-to-shopping-cart
        checkout-address-info-submit checkout-shipping-info-submit payment-info-submit
        abandon-cart cart-abandon""",
    Usual(3, Action.OPINION): """like love star thumbs-up thumb-up upvote fav favorite favourite
        add-to-favorites add-to-favourites""",
    Usual(3, Action.FOLLOW): "follow subscribe",
    Usual(2, Action.SAVE): "save bookmark wishlist add-to-wishlist wishlist-add add-to-list",
    Usual(2, Action.OTHER): "share cart-share comment download",
    Usual(1, Action.VIEW): """view pv detail detail-view view-detail click visit select view-cart cart-view
        select-promotion promotion-click shopping-cart-view shopping-cart-page-view quick-view""",
    Usual(1, Action.OTHER): "read watch play listen stream rate rating review",
    Usual(0, Action.OTHER): """impression shown view-item-list list-view list-filter view-promotion
        promotion-view search view-search-results scroll session-start first-visit user-engagement login
        sign-up order-update coupon-enter coupon-applied coupon-denied coupon-remove
        category-view category-page-view home-page-view collection-view view-category search-submit
        screen-view first-open app-open form-start form-submit generate-lead complete-registration
        sign-in sign-out identify promotion-offer promotion-not-offer""",
    Usual(-1, Action.CART): """remove-from-cart remove-cart cart-remove remove-from-basket basket-remove
        remove-from-bag delete-from-cart product-removed""",
    Usual(-1, Action.SAVE): "unsave unbookmark remove-from-wishlist wishlist-remove remove-from-list",
    Usual(-1, Action.FOLLOW): "unfollow unsubscribe",
    Usual(-1, Action.PURCHASE): """return refund cancel cancellation chargeback order-return return-order
        order-refund refund-order order-cancel cancel-order""",
    Usual(-1, Action.OPINION): """dislike thumbs-down thumb-down downvote not-interested hide hidden dismiss
        block report report-spam report-abuse spam mark-as-spam complaint unlike unstar unfavorite unfavourite
        remove-from-favorites""",
}
# What became of an order. These have no other spellings, since `ship` or `process` is no purchase.
_STATUSES = {
    Usual(5, Action.PURCHASE): """complete completed processing pending pending-payment on-hold authorized
        approved confirmed invoiced shipped dispatched delivered fulfilled unfulfilled partially-fulfilled
        partially-paid partially-refunded partially-shipped""",
    Usual(0, Action.OTHER): "failed declined expired draft checkout-draft unavailable",
    Usual(-1, Action.PURCHASE): "void voided restocked",
}
_OBJECTS = "item", "items", "product", "products", "page", "content", "article", "video"


def _spellings(name: str) -> set[str]:
    """`add-to-cart` is also `added to cart`, `product added to cart` and `add item to cart`."""
    words = name.split("-")
    forms = [words]
    for place, word in enumerate(words):
        # Forms that English lacks do no harm, since no log has them.
        for inflected in f"{word}s", f"{word.removesuffix('e')}ed", f"{word}{word[-1]}ed":
            forms.append([*words[:place], inflected, *words[place + 1 :]])
    spellings = {"".join(form) for form in forms}
    for form, noun, place in product(forms, _OBJECTS, {0, 1, len(words)}):
        spellings.add("".join([*form[:place], noun, *form[place:]]))
    return spellings


# The keys of both are spelled as `event_key` spells them.
STATUSES = {name.replace("-", ""): usual for usual, names in _STATUSES.items() for name in names.split()}
USUAL = STATUSES | {
    spelling: usual
    for usual, names in _NAMES.items()
    for name in names.split()
    for spelling in _spellings(name)
}
