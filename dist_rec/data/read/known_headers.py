"""The one table of the headers that tools write, and the column that each stands for."""

import re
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
    "references": ("referenced_works", "reference_ids", "outCitations", "cites"),
    **dict.fromkeys(["event", "weight", "basket_id", "session_id", "quantity", "rank", "score"], ()),
    **dict.fromkeys(["split", "article_id", "query_id", "label", "title", "abstract"], ()),
}

# Headers that often stand for a column, and sometimes for something else. To take one is a guess, which
# its cells must bear out. A column's own name may be listed.
LIKELY: dict[str, str] = {
    "user_id": "customer_id visitor_id member_id account_id user",
    "item_id": "product_id movie_id book_id app_id track_id article_id sku stock_code isbn item",
    "rating": "star_rating book_rating user_rating is_recommended recommended voted_up liked score label",
    "timestamp": "datetime time created_at event_time review_date invoice_date t_dat ts",
    "time_of_day": "time_of_day",
    "text": "review_body comment body content summary",
    "event": "event event_type event_name behavior_type interaction_type",
    "weight": "weight",
    "basket_id": """order_id invoice invoice_no invoice_id invoice_number order_number order_no receipt_id
        transaction_id basket""",
    "session_id": "session user_session visit_id",
    "quantity": "quantity qty quantity_ordered order_quantity item_quantity",
    "rank": "position ranking",
    "score": "prediction predicted_rating predicted_score similarity",
    "query_id": "citing_id citing_corpus_id citing query",
    "article_id": "cited_id cited_corpus_id cited paper_id doc_id corpus_id",
    "label": "relevance score rating",
    "title": "headline display_name",
    "abstract": "summary description text",
}


@lru_cache(maxsize=4096)
def plain_header(header: str) -> str:
    """`User ID`, `userId` and RecBole's `user_id:token` all name `user_id`."""
    return re.sub(r":(token|float)(_seq)?$|[\s_-]", "", header).casefold()


def usual_headers(column: str) -> list[str]:
    """Return every known header of a column, the surest first, as `plain_header` spells them."""
    return [plain_header(name) for name in (column, *ALIASES[column], *LIKELY.get(column, "").split())]
