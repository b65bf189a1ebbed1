"""A run on a finite pool, whose rows go by their indices."""
