"""Know a framework's objects by the package of their class."""


def is_disconnect(error: object) -> bool:
    """Starlette throws this into a request's dependencies when its client hangs up."""
    return type(error).__name__ == "ClientDisconnect" and derives_from(error, "starlette")


def derives_from(value: object, package: str) -> bool:
    return any(package_of(kind) == package for kind in type(value).__mro__)


def package_of(kind: type) -> str:
    return kind.__module__.partition(".")[0]
