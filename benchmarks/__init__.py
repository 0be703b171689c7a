"""Timings of the tuned paths beside plainly written twins. The tests hold the two equal."""
