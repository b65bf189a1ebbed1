"""From the runs so far to the next round."""
