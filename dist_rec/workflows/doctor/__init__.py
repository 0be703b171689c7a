"""`doctor`: whether the machines are ready for work."""
