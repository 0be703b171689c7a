"""Names that follow from content."""

import hashlib
import json
from typing import Any


def digest(content: Any) -> str:
    """Return a short, stable name for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()[:12]
