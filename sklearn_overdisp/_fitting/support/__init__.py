"""Which rows and terms have finite estimates."""
