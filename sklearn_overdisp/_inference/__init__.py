"""What follows from the estimates: covariances, predictions, tables and summaries."""
