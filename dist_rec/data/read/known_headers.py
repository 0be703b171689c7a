"""The one table of the headers that tools write, and the column that each stands for."""

import re
from collections.abc import Sequence
from functools import lru_cache

# Each column's other headers, in order of preference.
ALIASES: dict[str, tuple[str, ...]] = {
    "user_id": ("reviewerID",),
    # Amazon's 2023 files have both; their `asin` is one colour or size of `parent_asin`.
    "item_id": ("parent_asin", "asin", "business_id"),
    "rating": ("overall", "stars"),
    "timestamp": ("unixReviewTime", "date"),
    "time_of_day": (),
    "text": ("reviewText", "review_text", "review", "description"),
    "abstract": ("abstract_note",),
    "references": ("referenced_works", "reference_ids", "outCitations", "cites"),
    **dict.fromkeys(["event", "weight", "basket_id", "session_id", "quantity", "rank", "score"], ()),
    **dict.fromkeys(["split", "article_id", "query_id", "label", "title", "anonymous_id"], ()),
}

# Headers that often stand for a column, and sometimes for something else. To take one is a guess, which
# its cells must bear out. A column's own name may be listed.
LIKELY: dict[str, str] = {
    "user_id": "customer_id visitor_id member_id account_id user distinct_id",
    # It serves where the user's id is blank.
    "anonymous_id": """user_pseudo_id visitor_id full_visitor_id anon_id guest_id cookie_id browser_id
        client_id domain_userid device_id""",
    "item_id": """product_id movie_id book_id app_id track_id article_id sku stock_code isbn item aid
        item_ids product_ids items history""",
    "rating": "star_rating book_rating user_rating is_recommended recommended voted_up liked score label",
    "timestamp": "datetime time created_at event_time review_date invoice_date t_dat ts",
    "time_of_day": "time_of_day",
    "text": "review_body comment body content summary",
    "event": """event event_type event_name behavior_type behaviour_type interaction_type action_type
        feedback_type""",
    "weight": "weight",
    "basket_id": """order_id invoice invoice_no invoice_id invoice_number order_number order_no receipt_id
        transaction_id basket""",
    "session_id": "session user_session visit_id",
    "quantity": """quantity qty quantity_ordered qty_ordered quantity_purchased order_quantity order_qty
        item_quantity item_qty product_quantity product_qty line_quantity lineitem_quantity""",
    "rank": "position ranking",
    "score": "prediction predicted_rating predicted_score similarity",
    "query_id": "citing_id citing_corpus_id citing query",
    "article_id": "cited_id cited_corpus_id cited paper_id doc_id corpus_id",
    "label": "relevance score rating",
    "title": "headline display_name",
    "abstract": "summary description text",
}

# Words by which any header tells what its cells may be.
_WORDS: dict[str, str] = {
    "deed": "action event behavior behaviour interaction activity feedback verb",
    "type": "type kind",
    "status": "status state",
    "place": "page source referrer channel medium category placement screen location genre tag tags",
    "owner": "user customer member account subscription visitor product",
    "quantity": "quantity qty units pieces pcs",
    "money": "amount price total subtotal revenue sales",
    "aside": "discount tax profit margin shipping fee change stock inventory refunded returned",
}
# Columns of true and false, without any `is_`. A row is no like if one of the first is set, or one of the
# second is not.
FLAGS_AGAINST = "returned", "return", "refunded", "refund", "cancelled", "canceled", "disliked", "dislike"
FLAGS_FOR = "click", "clicked", "purchase", "purchased", "bought", "converted"

# Further headers that ids have in a catalogue or in profiles. They show which row is the header.
OF_ENTRIES = {
    "item_id": (
        "variant_sku",
        "variant_id",
        "product_code",
        "item_code",
        "handle",
        "url_handle",
        "handle_id",
    ),
    "user_id": ("email", "email_address"),
}


@lru_cache(maxsize=4096)
def plain_header(header: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` all name `user_id`."""
    return re.sub(r":(token|float)(_seq)?$|[\s_-]", "", header).casefold()


def usual_headers(column: str) -> list[str]:
    """Return every known header of a column, the surest first, as `plain_header` spells them."""
    return [plain_header(name) for name in (column, *ALIASES[column], *LIKELY.get(column, "").split())]


def known_among(headers: Sequence[str], column: str) -> list[str]:
    """Return those of the headers that are known for a column, the surest first."""
    return [
        header
        for name in usual_headers(column)
        for header in headers
        if name in (plain_header(header), *path_endings(header))
    ]


def path_endings(header: str) -> list[str]:
    """The nested `order.customer.id` may be known as `customer_id` or as `id`."""
    *parents, key = header.split(".")
    return [plain_header(parents[-1] + key), plain_header(key)] if parents else []


def header_words(header: str) -> list[str]:
    """`FeedbackType` has two words, and a nested field has those of its own key."""
    return [word.lower() for word in re.findall("[A-Z]?[a-z]+|[A-Z]+(?![a-z])", header.rpartition(".")[2])]


def has_word(header: str, kind: str) -> bool:
    return not set(header_words(header)).isdisjoint(_WORDS[kind].split())


def is_status(header: str) -> bool:
    return has_word(header, "status")


def is_of_something_else(header: str) -> bool:
    """Whether a header is of a page, an account or a product, whose values may only look like events."""
    return has_word(header, "place") or (has_word(header, "owner") and not has_word(header, "deed"))


def suggests_events(header: str) -> bool:
    return any(has_word(header, kind) for kind in ("deed", "type", "status")) and not is_of_something_else(
        header
    )


def is_order_counter(header: str) -> bool:
    """Whether a header promises numbers that grow from each of a user's orders or visits to the next."""
    words = " ".join(header_words(header))
    return bool(re.fullmatch("(order|basket|visit|session) ?(number|num|no|nr|seq|sequence|index)", words))
