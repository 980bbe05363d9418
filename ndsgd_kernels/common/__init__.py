"""Helpers that several layers of the package share. They import from none of them."""
