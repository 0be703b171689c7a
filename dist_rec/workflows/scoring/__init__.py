"""The work of `evaluate`, for each kind of data."""
