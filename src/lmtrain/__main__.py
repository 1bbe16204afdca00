"""`python -m lmtrain`, the same as the `lmtrain` command."""

from lmtrain.cli import main

if __name__ == "__main__":
    main()
