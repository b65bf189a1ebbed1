"""Support points that are free to move in a region."""
