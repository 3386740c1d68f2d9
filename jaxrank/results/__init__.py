"""The results of a fit, by label."""
