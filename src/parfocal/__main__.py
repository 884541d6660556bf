"""`python -m parfocal`, which is also how torchrun starts it."""

from parfocal.cli import main

if __name__ == "__main__":
    main()
