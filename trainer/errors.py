"""Failures that are told to the user as a cause and a remedy, without a traceback."""


class Failure(Exception):
    status = 1

    def __init__(self, cause: str, remedy: str = "") -> None:
        super().__init__(cause, remedy)
        self.cause = cause
        self.remedy = remedy

    def __str__(self) -> str:
        return f"{self.cause}\n{self.remedy}".strip()


class BadInput(Failure):
    status = 2


class DoesNotFit(Failure):
    status = 3
