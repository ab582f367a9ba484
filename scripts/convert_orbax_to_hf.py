"""Converts an Orbax folder back to safetensors. Takes `cbjax convert`'s flags."""

import sys

from cbjax.cli import main

if __name__ == "__main__":
    main(["convert", "--to=hf", *sys.argv[1:]])
