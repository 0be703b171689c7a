"""Text to tokens, a vocabulary, word vectors and sentence vectors."""
