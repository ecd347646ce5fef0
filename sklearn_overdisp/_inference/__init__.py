"""Covariances, tests and predictions."""
