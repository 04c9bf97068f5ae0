"""Conditions that a trial must meet, besides the threshold, to be accepted. Each implements `Check`."""
