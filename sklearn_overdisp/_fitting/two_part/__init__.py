"""The search among the peaks of a likelihood with a zero part."""
