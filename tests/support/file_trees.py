"""Helpers that create and list trees of files."""


def write_files(directory, contents):
    """Write each text of `contents` at its relative path, and return `directory`."""
    for relative_path, text in contents.items():
        path = directory / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text)
    return directory


def list_files(directory):
    return [path for path in directory.rglob("*") if path.is_file()]
