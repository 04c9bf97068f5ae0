"""The entry point of the `voxkin` command and of `python -m voxkin`."""

from voxkin.cli.exit_codes import exit_on_failure


def run_command() -> None:
    with exit_on_failure():
        from voxkin.cli.main import main  # a failed import must not exit with code 1 either
    main()


if __name__ == "__main__":
    run_command()
