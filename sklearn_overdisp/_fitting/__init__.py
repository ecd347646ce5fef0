"""The one driver that fits every model: rank, separation and the search for the maximum."""
