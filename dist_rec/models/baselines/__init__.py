"""The baselines of both papers, and those that practitioners use. docs/baselines.md lists them."""
