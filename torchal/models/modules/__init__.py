"""The modules that come with the library: formulas, curves, surfaces and the paper's two."""
