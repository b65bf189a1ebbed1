"""From a configuration to a model and a space."""
