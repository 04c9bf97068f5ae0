"""Text-independent verification with adapted Gaussian mixtures (Neiberg 2001)."""
