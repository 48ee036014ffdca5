"""The built-in fusions, one a file. Importing one registers it."""

from . import gradient_add, linear_add, linear_bias

__all__ = ["gradient_add", "linear_add", "linear_bias"]
