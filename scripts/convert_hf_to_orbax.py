"""Converts a Hugging Face checkpoint to an Orbax folder. Takes `cbjax convert`'s flags."""

import sys

from cbjax.cli import main

if __name__ == "__main__":
    main(["convert", "--to=orbax", *sys.argv[1:]])
