"""The stored forms of models and voiceprints."""
