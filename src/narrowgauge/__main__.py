"""The entry point of the `narrowgauge` command."""


def main() -> None:
    """Run the command, and exit with its status."""
    from narrowgauge.cli.app import main as run

    run()


if __name__ == "__main__":
    main()
