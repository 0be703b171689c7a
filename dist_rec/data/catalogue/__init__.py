"""What is known of each item apart from its interactions."""
