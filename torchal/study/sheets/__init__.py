"""Users' tables, from bytes to rows of results."""
