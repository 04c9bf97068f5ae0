"""From a recipe and data to a `Model`."""
