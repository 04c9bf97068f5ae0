"""The trials behind `fixtures/expected.json`. They use only the documented API, so any release runs them."""

from dataclasses import asdict

PROMPT = "ai ou ea iu oe"
WRONG_PROMPT = "ua ea ou ai iu"
RECORDING_NAMES = ("enrollment", "target", "nontarget")


def score_with_model(model, audio_directory):
    """Enroll one recording. Return the model's fingerprint, and its verdicts with and without text."""
    enrollment_path, *test_paths = (audio_directory / f"{name}.flac" for name in RECORDING_NAMES)
    results = {"fingerprint": model.fingerprint}
    for condition, text in (("with text", PROMPT), ("without text", None)):
        voiceprint = model.enroll([model.prepare(enrollment_path, text)])
        gallery = model.gather([voiceprint])
        for path in test_paths:
            [verdict] = model.judge(model.prepare(path, text), gallery)
            results[f"{path.stem} {condition}"] = asdict(verdict)
    return results


def verify_with_store(verifier, audio_directory):
    """Return verdicts against the stored speakers. The target recording is alice, and the other is bob."""
    target_path = audio_directory / "target.flac"
    nontarget_path = audio_directory / "nontarget.flac"
    results = {
        "alice target": verifier.verify("alice", target_path),
        "alice target with prompt": verifier.verify("alice", target_path, PROMPT),
        "alice target with wrong prompt": verifier.verify("alice", target_path, WRONG_PROMPT),
        "alice nontarget": verifier.verify("alice", nontarget_path),
        "bob target": verifier.verify("bob", nontarget_path),
        "carol nontarget": verifier.verify("carol", target_path),
        "identification": verifier.identify(target_path),
    }
    return {name: asdict(result) for name, result in results.items()}
