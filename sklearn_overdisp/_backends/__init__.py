"""Rows in blocks and their matrix products: in memory with threads, or on Dask."""
