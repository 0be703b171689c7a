"""What every package may use: errors, messages, devices, threads and ragged arrays."""
