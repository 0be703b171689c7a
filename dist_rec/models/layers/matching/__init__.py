"""POLAR's network, which scores a pair of articles from their word-by-word matching matrix."""
