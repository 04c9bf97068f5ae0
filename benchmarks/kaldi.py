"""Kaldi's command-line tools as a reference implementation. Each uses one thread by default."""

import os
import subprocess
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from voxkin.frontend.features import FeatureConfig
from voxkin.models.bank import GaussianBank

NULL_ARCHIVE = "ark:/dev/null"


class Kaldi:
    def __init__(self, install_prefix: Path, work_directory: Path) -> None:
        self.work_directory = work_directory
        path = f"{install_prefix.resolve() / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self._environment = {**os.environ, "PATH": path, "OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}

    def run_commands(self, *commands: str) -> None:
        """Run shell `commands` concurrently in the work directory. Command N's stderr goes to `log.N`."""
        processes = [
            subprocess.Popen(
                ["bash", "-eo", "pipefail", "-c", f"exec 2>log.{index}; {command}"],
                cwd=self.work_directory,
                env=self._environment,
                stdout=subprocess.DEVNULL,
            )
            for index, command in enumerate(commands)
        ]
        for index, process in enumerate(processes):
            if process.wait():
                raise RuntimeError((self.work_directory / f"log.{index}").read_text()[-2000:])

    def write_gmm(self, name: str, gmm: GaussianBank) -> None:
        (self.work_directory / "gmm.txt").write_text(format_diag_gmm(gmm))
        self.run_commands(f"gmm-global-copy gmm.txt {name}")

    def train_ubm(
        self, scp_lines: Sequence[str], config: FeatureConfig, num_components: int, num_jobs: int
    ) -> None:
        """Train a diagonal UBM from `wav.scp` lines with the stages of Kaldi's speaker recipes, in 16 passes.

        Eleven passes initialize the model, starting from half of `num_components`. One selects each frame's
        30 best components, and four EM passes evaluate only those.
        """
        jobs = range(num_jobs)
        for job in jobs:
            (self.work_directory / f"wav.{job}.scp").write_text("".join(scp_lines[job::num_jobs]))
        self.run_commands(
            *(
                f"{build_mfcc_command(config)} scp:wav.{job}.scp ark:mfcc.{job}; "
                f"compute-vad --vad-energy-threshold=5.5 ark:mfcc.{job} ark:vad.{job}; "
                f"add-deltas --delta-order={config.deltas} ark:mfcc.{job} ark:- "
                "| apply-cmvn-sliding --center=true --cmn-window=300 ark:- ark:- "
                f"| select-voiced-frames ark:- ark:vad.{job} ark:feats.{job}"
                for job in jobs
            )
        )
        self.run_commands(
            f"cat feats.? | gmm-global-init-from-feats --num-threads={num_jobs} --num-frames=500000 "
            f"--num-gauss={num_components} --num-gauss-init={num_components // 2} --num-iters=11 ark:- ubm"
        )
        self.run_commands(*(f"gmm-gselect --n=30 ubm ark:feats.{job} ark:best.{job}" for job in jobs))
        for _ in range(4):
            self.run_commands(
                *(
                    f"gmm-global-acc-stats --gselect=ark:best.{job} ubm ark:feats.{job} acc.{job}"
                    for job in jobs
                )
            )
            self.run_commands("gmm-global-sum-accs - acc.? | gmm-global-est ubm - next; mv next ubm")


def format_diag_gmm(gmm: GaussianBank) -> str:
    """Return `gmm` in the text format of Kaldi's `DiagGmm`."""
    return (
        f"<DiagGMM> <WEIGHTS> [ {' '.join(map(str, gmm.weights[0]))} ] "
        f"<MEANS_INVVARS> {format_matrix(gmm.means[0] / gmm.variances[0])} "
        f"<INV_VARS> {format_matrix(1 / gmm.variances[0])} </DiagGMM>\n"
    )


def format_matrix(matrix: np.ndarray) -> str:
    return "[\n" + "\n".join(" ".join(map(str, row)) for row in matrix) + " ]"


def build_mfcc_command(config: FeatureConfig) -> str:
    """Dithering is disabled, because Voxkin does not dither and it would slow Kaldi down."""
    return (
        f"compute-mfcc-feats --dither=0 --window-type={config.window} --num-mel-bins={config.bands} "
        f"--num-ceps={config.cepstra} --low-freq={config.low_hz} --high-freq={config.high_hz}"
    )
