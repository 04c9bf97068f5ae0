"""Speaker embeddings: the `Embedder` protocol, its implementations, windowing and the scoring backend."""
