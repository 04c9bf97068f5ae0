import numpy as np

from voxkin.embeddings.backend import EmbeddingBackend, WccnConfig, fit_wccn_backend, length_normalize


def test_fit_wccn_backend_scores_equal_regularized_mahalanobis_cosine():
    rng = np.random.default_rng(0)
    channel_scales = np.array([3, 1, 0.3, 0.1, 0.1])
    groups = rng.normal(size=(50, 1, 5)) + channel_scales * rng.normal(size=(50, 4, 5))
    state = fit_wccn_backend(list(groups), WccnConfig(ridge=0.5)).to_state_dict()
    vectors = rng.normal(size=(6, 5))
    actual = EmbeddingBackend.from_state_dict(state).normalize_embeddings(vectors)

    covariance = np.mean([np.cov(group.T) for group in length_normalize(groups)], axis=0)
    products = vectors @ np.linalg.inv(5 * covariance / np.trace(covariance) + 0.5 * np.eye(5)) @ vectors.T
    norms = np.sqrt(np.diag(products))
    assert np.allclose(actual @ actual.T, products / np.outer(norms, norms), atol=1e-5)
