"""Recipes: the built-in TOML files, their parser, and the registry of systems that they can name."""
