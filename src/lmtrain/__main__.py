"""The `lmtrain` command, and `python -m lmtrain`."""

from lmtrain import startup
from lmtrain.errors import exit_quietly_on_ctrl_c


def main() -> None:
    exit_quietly_on_ctrl_c()
    startup.begin_command()
    from lmtrain import cli

    cli.main()


if __name__ == "__main__":
    main()
