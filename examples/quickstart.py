"""Train and evaluate a model on synthetic voices, with the same two commands as for real speech."""

import subprocess
import sys
from pathlib import Path

from synthetic_voices import write_corpus

directory = Path(sys.argv[1] if len(sys.argv) > 1 else "quickstart")
print(f"Writing synthetic voices to {directory}. The first run also compiles the kernels.", flush=True)
write_corpus(directory)

model_path = directory / "model.voxkin"
commands: list[list[str | Path]] = [
    ["train", directory / "background", "--recipe", "gmm-ubm", "--set", "terms=16", "--out", model_path],
    ["evaluate", directory / "protocol", "--model", model_path, "--out", directory / "results"],
]
for command in commands:
    print("$ voxkin", *command, flush=True)
    subprocess.run([sys.executable, "-m", "voxkin", *command], check=True)
