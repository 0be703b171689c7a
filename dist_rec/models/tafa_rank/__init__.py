"""`tafa_rank`: TAFA trained to rank."""
