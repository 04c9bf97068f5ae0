"""The disk cache for features, and the training checkpoints that it stores."""
