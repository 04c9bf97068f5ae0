"""The path from audio to a verdict: probe, subsystem scores, calibration, checks, decision."""
