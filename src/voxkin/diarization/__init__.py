"""Who speaks when: from window embeddings to speaker turns, and their scores against voiceprints."""
