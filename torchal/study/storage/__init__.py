"""A study's record, and everything that changes it."""
