"""Finding a pretrained embedder's ONNX file, on disk or on Hugging Face."""

import posixpath
import re
from importlib.util import find_spec
from pathlib import Path

from platformdirs import user_cache_path

from voxkin.errors import InputError

DEFAULT_NAME = "wespeaker-resnet34"
DEFAULT_EMBEDDER = "Wespeaker/wespeaker-voxceleb-resnet34-LM"
DEFAULT_FILENAME = "voxceleb_resnet34_LM.onnx"
DEFAULT_REVISION = "f0c48c298fd835726c27956a5d617bad7115627e"
HUB_PREFIX = "hf://"
HUB_ID_PATTERN = re.compile(r"(?P<repository>\w[\w.-]*/\w[\w.-]*)(?:/(?P<filename>.+\.onnx))?")
FILE_SUFFIX_PATTERN = re.compile(r"\.[A-Za-z]\w*$")  # but not a version number, as in "model-v1.0"


def find_embedder_file(source: str) -> Path:
    """Return the file `source`, or download `DEFAULT_NAME`, `OWNER/NAME` or `hf://OWNER/NAME/FILE.onnx`."""
    path = Path(source).expanduser()
    if path.is_file():
        return path
    if source == DEFAULT_NAME:
        source = HUB_PREFIX + DEFAULT_EMBEDDER
    hub_id = HUB_ID_PATTERN.fullmatch(source.removeprefix(HUB_PREFIX))
    # A mistyped path must not be sent to the hub: it is private, and could name a stranger's repository.
    if not hub_id or (not source.startswith(HUB_PREFIX) and _is_local_path(path)):
        raise InputError(
            f"{source}: no such file. Give an ONNX file, {DEFAULT_NAME}, or {HUB_PREFIX}OWNER/NAME or "
            f"{HUB_PREFIX}OWNER/NAME/FILE.onnx for Hugging Face."
        )
    return _download_from_hub(hub_id["repository"], hub_id["filename"])


def _is_local_path(path: Path) -> bool:
    return bool(FILE_SUFFIX_PATTERN.search(path.name)) or Path(path.parts[0]).exists()


def _download_from_hub(repository: str, filename: str | None) -> Path:
    """Download `filename` or, by default, the only ONNX file in `repository`."""
    if not find_spec("huggingface_hub"):
        raise InputError("a download needs huggingface_hub. Install Voxkin with the extra [neural].")
    from huggingface_hub import list_repo_files

    revision = None
    if repository == DEFAULT_EMBEDDER and filename is None:
        filename = DEFAULT_FILENAME
        revision = DEFAULT_REVISION
    try:
        if filename:
            candidates = [filename]
        else:
            candidates = [name for name in list_repo_files(repository) if name.endswith(".onnx")]
        if len(candidates) == 1:
            return _download_export(repository, candidates[0], revision)
    except Exception as error:  # the error types depend on which HTTP library the hub client uses
        raise InputError(
            f"{repository}: no such local file, and the download from Hugging Face failed "
            f"({type(error).__name__}). Download {filename or 'its ONNX file'} from "
            f"https://huggingface.co/{repository}, and give the path of that file instead."
        ) from None
    raise InputError(
        f"{repository}: it has {len(candidates)} ONNX files. "
        f"Select one as {HUB_PREFIX}{repository}/FILE.onnx."
    )


def _download_export(repository: str, filename: str, revision: str | None) -> Path:
    """Download an ONNX file with any external data."""
    from huggingface_hub import hf_hub_download

    from voxkin.embeddings.onnx_files import list_external_files

    path = Path(hf_hub_download(repository, filename, revision=revision))
    data_names = [
        posixpath.join(posixpath.dirname(filename), name) for name in list_external_files(path.read_bytes())
    ]
    if not data_names:
        return path
    # The hub's cache consists of symbolic links, which onnx does not accept as external data.
    directory = user_cache_path("voxkin") / "exports" / repository
    for name in (*data_names, filename):
        hf_hub_download(repository, name, revision=revision, local_dir=directory)
    return directory / filename
