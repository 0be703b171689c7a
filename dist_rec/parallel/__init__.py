"""The ranks of a training, and the tables that are sharded over them."""
