"""The whole model as a base rate times relativities."""
