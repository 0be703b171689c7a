"""Dates that pass for numbers in a catalogue."""

from dist_rec.data.read.time_cells import days_as_seconds

__all__ = ["LOOKALIKES", "days_as_seconds"]

# Their range, what they are, and the `date_format` that reads them.
LOOKALIKES = [
    (25_569, 60_000, "a spreadsheet's days", "spreadsheet"),
    (19_000_101, 21_001_231, "dates without hyphens", "%Y%m%d"),
]
