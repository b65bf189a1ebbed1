"""The data sets, networks and rival methods of the pool experiments."""
