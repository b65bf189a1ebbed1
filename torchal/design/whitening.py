from torchal.numerics.information import Information, compress  # noqa: F401
