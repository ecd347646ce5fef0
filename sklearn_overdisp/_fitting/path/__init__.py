"""Fits along a path of penalties."""
