"""Tests, and the distributions that they are referred to."""
