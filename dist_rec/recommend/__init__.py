"""From a query to its list, with a saved model."""
