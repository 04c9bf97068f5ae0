"""Text normalization, forced alignment, and verification that a prompt was spoken."""
