"""The objective, its penalties, and the Newton iterations that maximise it."""
