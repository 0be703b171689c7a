"""POLAR (Du, Tang and Ding, ECML-PKDD 2018)."""
