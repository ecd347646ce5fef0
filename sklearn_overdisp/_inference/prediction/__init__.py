"""Predictions for new rows, with their errors and checks."""
