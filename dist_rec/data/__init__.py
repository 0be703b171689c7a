"""Users' files to sharded Parquet, and a rank's share of that as batches."""
