"""`python -m auditable_sdk` is the `auditable` command."""

from .cli import main

if __name__ == "__main__":
    main(prog_name="auditable")
