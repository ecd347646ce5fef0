"""Whatever needs the training rows."""
