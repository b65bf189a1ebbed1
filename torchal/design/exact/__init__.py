"""Plans of whole runs."""
