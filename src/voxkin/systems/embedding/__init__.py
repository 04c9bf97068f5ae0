"""Verification with one vector per recording: an i-vector or a neural embedding."""
