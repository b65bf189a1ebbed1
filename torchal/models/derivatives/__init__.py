"""A checked copy of a user's module, and the ways to differentiate it row by row."""
