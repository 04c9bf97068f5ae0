"""Score normalization, calibration, thresholds and metrics, independent of the system that scored."""
