"""The `yb-extract` command."""

import sys

from yb_extract import VERSION_LINE


def main() -> None:
    if sys.argv[1:] == ["--version"]:  # loading the parser would be most of its time
        print(VERSION_LINE)
        return

    from yb_extract.cli import app

    app.main()


if __name__ == "__main__":
    main()
