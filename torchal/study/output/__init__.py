"""A study or a fit as text, JSON, pictures and a page."""
