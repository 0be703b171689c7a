"""`tafa_next`: what a user will want next."""
