"""Fits in which random effects and smooths are integrated out."""
