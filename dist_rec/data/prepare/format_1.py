"""Goes with its last importer."""


def is_format_1(fingerprint: str) -> bool:
    return "-" not in fingerprint
