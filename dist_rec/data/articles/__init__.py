"""Articles, and the judged lists that link them."""
