"""Fits whose noise and prior are chosen by the evidence, for data that cannot settle a model."""
