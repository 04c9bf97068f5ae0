"""Compare the speed of the GMM-UBM system with Kaldi and scikit-learn, on an hour of real speech."""

import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain
from pathlib import Path

import numpy as np
from harness import (
    build_parser,
    describe_machine,
    measure_best_times,
    print_table,
    run_voxkin,
    write_data_subset,
)
from kaldi import NULL_ARCHIVE, Kaldi, build_mfcc_command
from sklearn.mixture import GaussianMixture
from threadpoolctl import threadpool_limits

import voxkin
from voxkin.corpus.archives import write_features
from voxkin.frontend.features import FeatureConfig, extract_features
from voxkin.frontend.mfcc import mfcc
from voxkin.kernels.executor import count_usable_cores
from voxkin.models.adaptation import MapSettings, adapt
from voxkin.models.bank import GaussianBank
from voxkin.models.em import train_gmm
from voxkin.models.frame_set import FrameSet
from voxkin.models.likelihood import select_top_terms, shift_from
from voxkin.models.statistics import GmmStats, collect_statistics
from voxkin.systems.gmm_ubm.config import GmmUbmConfig

GMM_SIZES = [(512, 36), (64, 36), (2048, 36), (512, 60)]  # components, feature dimensions
OVERRIDES_BY_DIMENSION = {36: ["features.cepstra=12", "features.deltas=2"], 60: []}
SPEAKER_COUNT = 100
# The same number of passes over the data as `Kaldi.train_ubm`.
SIXTEEN_PASS_OVERRIDES = [
    "vq.iterations=6",
    "vq.stride=1",
    "vq.min_decrease=0",
    "em.iterations=8",
    "em.min_gain=0",
]
SKLEARN_BLOCK_FRAMES = 1024  # its `fit` processes all frames at once, but blocks of this size are faster
# {0} is the directory of the features.
KALDI_GMM_COMMANDS = {
    "e-step": "gmm-global-acc-stats ubm ark:{0}/feats.ark /dev/null",
    "select": "gmm-gselect --n=5 ubm ark:{0}/feats.ark ark:{0}/best",
    "score": "gmm-global-get-frame-likes --gselect=ark,s,cs:{0}/best speaker ark:{0}/feats.ark "
    + NULL_ARCHIVE,
}


def load_gmm_recipe(overrides: list[str]) -> GmmUbmConfig:
    recipe = voxkin.load_recipe("gmm-ubm", overrides)
    assert isinstance(recipe, GmmUbmConfig)
    return recipe


def format_speed_row(
    size: str, workload: float, job: str, seconds: float, reference_name: str, reference_seconds: float
) -> list[str]:
    """Speeds are `workload` per second."""
    speed = f"{workload / seconds:,.0f}"
    reference_speed = f"{workload / reference_seconds:,.0f}"
    return [job, size, speed, reference_name, reference_speed, f"{reference_seconds / seconds:.1f}×"]


def run_sklearn_e_step(gmm: GaussianBank, frames: np.ndarray, block_frames: int) -> None:
    """Compute the posteriors, and the zeroth-, first- and second-order statistics, in float32."""
    mixture = GaussianMixture(gmm.num_components, covariance_type="diag")
    mixture.weights_ = gmm.weights[0].astype(np.float32)
    mixture.means_ = gmm.means[0].astype(np.float32)
    mixture.precisions_cholesky_ = (gmm.variances[0] ** -0.5).astype(np.float32)
    for start in range(0, len(frames), block_frames):
        block = frames[start : start + block_frames]
        posteriors = mixture.predict_proba(block)
        stats = posteriors.sum(axis=0), posteriors.T @ block, posteriors.T @ (block * block)
    assert stats[1].dtype == np.float32


def time_mfcc(audio_paths: list[Path], kaldi: Kaldi) -> Iterator[list[str]]:
    """Both implementations read the same 16-bit WAV files."""

    def compute_all_mfccs(config: FeatureConfig) -> list[np.ndarray]:
        return [mfcc(voxkin.read_audio(path).samples, config) for path in audio_paths]

    kaldi.run_commands("head -1 data/wav.scp > one.scp")
    audio_seconds = sum(voxkin.read_audio(path).duration for path in audio_paths)
    for overrides in (["features.bands=23", "features.cepstra=13"], []):
        config = load_gmm_recipe(overrides).features
        command = build_mfcc_command(config)
        times = measure_best_times(
            {
                "voxkin": partial(compute_all_mfccs, config),
                "kaldi": partial(kaldi.run_commands, f"{command} scp:data/wav.scp {NULL_ARCHIVE}"),
                "startup": partial(kaldi.run_commands, f"{command} scp:one.scp {NULL_ARCHIVE}"),
            }
        )
        kaldi_seconds = times["kaldi"] - times["startup"]
        format_row = partial(format_speed_row, f"{config.bands} bands", audio_seconds)
        yield format_row("MFCC, × real time", times["voxkin"], "`compute-mfcc-feats`", kaldi_seconds)


def time_gmm(
    audio_paths: list[Path], kaldi: Kaldi, num_components: int, dimensions: int
) -> Iterator[list[str]]:
    recipe = load_gmm_recipe(OVERRIDES_BY_DIMENSION[dimensions])
    all_features = (extract_features(voxkin.read_audio(path), recipe.features) for path in audio_paths)
    utterances = [frames for frames in all_features if len(frames)]
    ubm = train_gmm(FrameSet(utterances), num_components, recipe.vq, recipe.em).bank
    speaker_gmms = [
        adapt(ubm, collect_statistics(ubm, frames), MapSettings()) for frames in utterances[:SPEAKER_COUNT]
    ]
    offsets = np.stack([shift_from(ubm, gmm) for gmm in speaker_gmms])
    selections = [select_top_terms(ubm, frames, 5) for frames in utterances]
    all_frames = np.concatenate(utterances)
    one_core_frames = FrameSet(utterances, voxkin.Workers(1))
    two_core_frames = FrameSet(utterances, voxkin.Workers(2))

    # The run on a single frame measures Kaldi's time to start and to load the model.
    kaldi_inputs = {"full": utterances, "startup": [utterances[0][:1]]}
    for name, matrices in kaldi_inputs.items():
        directory = kaldi.work_directory / name
        directory.mkdir(exist_ok=True)
        write_features(
            ((f"{index:05}", frames) for index, frames in enumerate(matrices)), directory, "kaldi", 0.01
        )
    kaldi.write_gmm("ubm", ubm)
    kaldi.write_gmm("speaker", speaker_gmms[0])

    accumulate_stats = partial(collect_statistics, ubm)
    jobs: dict[str, Callable[[], object]] = {
        "e-step": partial(one_core_frames.map_reduce, accumulate_stats, GmmStats.create_empty(ubm)),
        "two cores": partial(two_core_frames.map_reduce, accumulate_stats, GmmStats.create_empty(ubm)),
        "select": lambda: [select_top_terms(ubm, frames, 5) for frames in utterances],
        "score": lambda: [
            selection.compute_adapted_log_likelihoods(offsets).sum(axis=1) for selection in selections
        ],
        "sklearn": partial(run_sklearn_e_step, ubm, all_frames, len(all_frames)),
        "sklearn blocks": partial(run_sklearn_e_step, ubm, all_frames, SKLEARN_BLOCK_FRAMES),
    }
    for job, command in KALDI_GMM_COMMANDS.items():
        for name in kaldi_inputs:
            jobs[f"{job} {name}"] = partial(kaldi.run_commands, command.format(name))
    with threadpool_limits(1):
        times = measure_best_times(jobs)

    kaldi_times = {job: times[f"{job} full"] - times[f"{job} startup"] for job in KALDI_GMM_COMMANDS}
    format_row = partial(format_speed_row, f"{num_components} × {dimensions}", len(all_frames))
    yield format_row("E-step, frames/s", times["e-step"], "`gmm-global-acc-stats`", kaldi_times["e-step"])
    yield format_row("E-step, frames/s", times["e-step"], "scikit-learn", times["sklearn"])
    yield format_row("E-step, frames/s", times["e-step"], "scikit-learn in blocks", times["sklearn blocks"])
    yield format_row("E-step on two cores", times["two cores"], "Voxkin on one", times["e-step"])
    yield format_row("Top-5 selection, frames/s", times["select"], "`gmm-gselect`", kaldi_times["select"])
    yield format_row(
        "Top-5 scoring, frames × models/s",
        times["score"] / SPEAKER_COUNT,
        "`gmm-global-get-frame-likes`",
        kaldi_times["score"],
    )


def time_training(kaldi: Kaldi) -> Iterator[list[str]]:
    """Time whole processes, from WAV files to a model file."""
    feature_config = load_gmm_recipe([]).features
    data_directory = kaldi.work_directory / "data"
    scp_lines = (data_directory / "wav.scp").read_text().splitlines(keepends=True)
    command = ["train", data_directory, "--out", kaldi.work_directory / "model", "--no-calibration"]
    command += [f"--set={override}" for override in SIXTEEN_PASS_OVERRIDES]

    def train_uncached(core_count: int) -> None:
        run_voxkin(
            *command, f"--threads={core_count}", VOXKIN_CACHE=tempfile.mkdtemp(dir=kaldi.work_directory)
        )

    for core_count in sorted({1, min(count_usable_cores(), 10)}):
        times = measure_best_times(
            {
                "voxkin": partial(train_uncached, core_count),
                "kaldi": partial(kaldi.train_ubm, scp_lines, feature_config, 512, core_count),
            },
            rounds=2,
        )
        speedup = times["kaldi"] / times["voxkin"]
        yield [str(core_count), f"{times['voxkin']:.1f}", f"{times['kaldi']:.1f}", f"{speedup:.1f}×"]


def main() -> None:
    parser = build_parser(__doc__)
    parser.add_argument("kaldi", type=Path, help="the directory that contains Kaldi's bin/")
    parser.add_argument("--quick", action="store_true", help="time only the MFCCs and the 512 × 36 GMM")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        kaldi = Kaldi(args.kaldi, Path(directory))
        audio_paths = write_data_subset(
            args.speech.resolve() / "background", kaldi.work_directory / "data", 3600
        )
        print(f"{describe_machine()}; {len(audio_paths)} recordings")
        sizes = GMM_SIZES[:1] if args.quick else GMM_SIZES
        rows = chain(time_mfcc(audio_paths, kaldi), *(time_gmm(audio_paths, kaldi, *size) for size in sizes))
        print_table(["Job", "Size", "Voxkin", "Reference", "Its speed", "Ratio"], rows)
        if not args.quick:
            print_table(["Cores", "`voxkin train`, s", "Kaldi's stages, s", "Ratio"], time_training(kaldi))


if __name__ == "__main__":
    main()
