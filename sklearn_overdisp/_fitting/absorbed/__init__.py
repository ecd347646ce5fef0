"""Fits in which fixed effects are eliminated."""
