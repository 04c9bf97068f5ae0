"""Statistical models (GMM, HMM, i-vector, x-vector, PLDA), their statistics and their estimators."""
