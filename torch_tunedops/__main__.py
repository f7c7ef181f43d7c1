"""`python -m torch_tunedops`."""

from torch_tunedops.cli import main

if __name__ == "__main__":
    raise SystemExit(main())
