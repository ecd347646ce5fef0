"""Formulas: from their text to a design."""
