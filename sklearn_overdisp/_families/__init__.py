"""Row mathematics: log-likelihoods and their derivatives. It never sees X."""
