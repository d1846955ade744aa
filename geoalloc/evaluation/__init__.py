"""Score a finished run's model: on text, on tasks, or for speed."""
