"""`python -m cbjax`, for a checkout that is not installed."""

from cbjax.cli import main

if __name__ == "__main__":
    main()
