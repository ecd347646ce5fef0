"""The choice of terms for a formula's ``auto()``."""
