"""What can be said of a run before any label is bought."""
