"""Goes with its last importer."""

ITEM_COLUMNS = ["item_id", "train_positives", "all_positives", "train_recent", "all_recent"]


def is_format_1(fingerprint: str) -> bool:
    return "-" not in fingerprint
