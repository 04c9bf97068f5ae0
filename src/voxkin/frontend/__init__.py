"""The front end: audio decoding, voice activity detection (VAD), features and augmentation."""
