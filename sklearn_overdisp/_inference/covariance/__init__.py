"""The covariance of the estimates, of every kind."""
