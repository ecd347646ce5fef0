"""The search along theta, and its limits."""
