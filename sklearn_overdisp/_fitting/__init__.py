"""From blocks to estimates: the objective, the solvers, rank and separation."""
