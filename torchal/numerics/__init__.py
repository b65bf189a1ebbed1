"""Batched numerical routines that know no statistics."""
