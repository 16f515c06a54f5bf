"""How an attempt ends, other than by finishing."""


class Failure(Exception):
    """`fault` is the "job"'s, which fails its run, or the "lab"'s, which has it tried again."""

    def __init__(self, fault: str, message: str) -> None:
        super().__init__(message)
        self.fault = fault


def mebibytes(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB"
