"""Generated data, so that every command runs without a download."""
