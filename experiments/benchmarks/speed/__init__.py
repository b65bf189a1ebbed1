"""Fits in plain torch and in generated code, beside hand-written JAX and C."""
