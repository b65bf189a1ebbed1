"""The one solver for optimal weights over a list of cells."""
