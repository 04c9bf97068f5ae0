"""Training the built-in model's subsystems one at a time, each into a file of a cache directory."""

from dataclasses import replace

import voxkin
from voxkin.arrays import add_key_prefix, array_to_text, split_by_prefix, text_to_array
from voxkin.corpus.data_dir import read_dataset
from voxkin.corpus.training_data import TrainingData
from voxkin.inference.model import Model
from voxkin.progress import prefix_progress
from voxkin.systems.cohort_training import train_cohort

TRAINING_SETS = ("background", "background-calls", "background-digits")
DATA_FILES = ("wav.scp", "utt2spk", "text", "spk2gender", "utt2corpus")
# These are trained on `background` alone, and the other subsystems on all of `TRAINING_SETS`.
BACKGROUND_SUBSYSTEMS = ("wide-hmm", "wide-network", "narrow-gmm", "narrow-network")
UNTRAINED_KEYS = {"band", "check"}


def merge_training_sets(speech_directory, cache_directory):
    """Return a data directory that lists the utterances of all of `TRAINING_SETS`."""
    directory = cache_directory / "training-data"
    directory.mkdir(parents=True, exist_ok=True)
    for file_name in DATA_FILES:
        contents = [(speech_directory / name / file_name).read_bytes() for name in TRAINING_SETS]
        (directory / file_name).write_bytes(b"".join(contents))
    return directory


def assemble_model(recipe, speech_directory, cache_directory, workers, progress):
    """Return the uncalibrated model of the fusion `recipe`, training the subsystems that are not cached."""
    merged_directory = merge_training_sets(speech_directory, cache_directory)
    state_dict = {}
    speaker_hashes = set()
    for name, config in recipe.get_subsystem_configs().items():
        path = cache_directory / f"{name}.voxkin"
        expected = config.model_dump(exclude=UNTRAINED_KEYS)
        if not path.exists() or voxkin.load_model(path).recipe.model_dump(exclude=UNTRAINED_KEYS) != expected:
            subsystem_progress = prefix_progress(progress, name)
            directory = speech_directory / "background" if name in BACKGROUND_SUBSYSTEMS else merged_directory
            voxkin.train(
                directory, config, path, calibration=False, workers=workers, progress=subsystem_progress
            )
            if name in BACKGROUND_SUBSYSTEMS and config.system == "embedding":
                model = replace_cohort(voxkin.load_model(path), config, merged_directory, workers, progress)
                voxkin.save_model(model, path)
        subsystem_state = voxkin.load_model(path).state_dict
        speaker_hashes.update(array_to_text(subsystem_state["speakers"]).split())
        state_dict |= add_key_prefix(
            f"parts/{name}", split_by_prefix(split_by_prefix(subsystem_state)["parts"])["voice"]
        )
    state_dict["speakers"] = text_to_array(" ".join(sorted(speaker_hashes)))
    return Model(recipe, state_dict)


def replace_cohort(model, config, data_directory, workers, progress):
    """Return the single-system `model` under `config`, with a cohort drawn from `data_directory`."""
    data = TrainingData(read_dataset(data_directory, voxkin.ReadOptions()), workers, progress)
    data.extract_frames(config.features)  # finds the utterances that have speech
    cohort = train_cohort(model.system, replace(data, augmentation=config.simulation), config.norm)
    state_dict = {key: values for key, values in model.state_dict.items() if "/cohort/" not in key}
    return Model(config, state_dict | add_key_prefix("parts/voice/cohort", cohort.to_state_dict()))
