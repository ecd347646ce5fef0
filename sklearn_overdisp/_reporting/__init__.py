"""Tables, summaries and the report: what a fit says to its reader."""
