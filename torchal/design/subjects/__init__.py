"""Sampling schedules for subjects whose parameters vary."""
