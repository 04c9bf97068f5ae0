"""Data directories, protocols, trial lists, corpus importers and feature archives."""
