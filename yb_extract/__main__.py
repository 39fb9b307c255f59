"""The `yb-extract` command."""

from yb_extract.cli.app import main

if __name__ == "__main__":
    main()
