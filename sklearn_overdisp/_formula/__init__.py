"""From a formula's text to the expressions of its terms, and their values in some rows."""
