"""Rows in blocks, their matrix products, and the threads that work through them."""
