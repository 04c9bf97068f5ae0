"""Compiled inner loops, and the thread pool and devices that run them."""
