"""Inference on arrays: pure functions that return arrays and a status."""
