"""Many simulated runs at once, and their losses."""
