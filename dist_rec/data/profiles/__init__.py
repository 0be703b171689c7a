"""What is known of each user apart from their interactions."""
