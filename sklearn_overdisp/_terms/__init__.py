"""The terms of a model: from a formula or from the columns of X, to a design."""
