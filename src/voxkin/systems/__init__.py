"""Verification systems. Each implements `System`, and none imports another."""
