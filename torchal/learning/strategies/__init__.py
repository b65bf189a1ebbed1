"""The built-in rules for choosing inputs."""
