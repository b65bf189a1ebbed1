"""Every feature, on a small input and on one ten times its usual size, beside its peer."""
