"""The voiceprint database. It stores opaque bytes and never parses a model or a voiceprint."""
