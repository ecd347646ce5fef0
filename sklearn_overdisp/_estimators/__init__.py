"""The scikit-learn surface. Saved models name these modules, so their classes stay put."""
