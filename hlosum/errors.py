"""The exceptions that hlosum raises. Each message is one line: the cause, then the way out."""


class HlosumError(Exception):
    """Base of every error that hlosum raises on purpose."""


class InputError(HlosumError, ValueError):
    """A module, an array, a file or an option that cannot be used as given."""


class LimitError(InputError):
    """An input past one of the documented limits."""


class CompileError(HlosumError, RuntimeError):
    """XLA refused the program, or compiled it without its instrumentation."""


class DeviceError(HlosumError, RuntimeError):
    """The device is missing, failed while running, or computed a wrong known answer."""


def later_version(what: object, found: int, known: int) -> InputError:
    return InputError(
        f"{what} has format version {found}, and this hlosum reads up to {known}: upgrade hlosum"
    )


def one_line(error: BaseException | str, limit: int = 400) -> str:
    """Another library's message, cut to fit inside one of ours."""
    text = " ".join(str(error).split())
    return text if len(text) <= limit else text[:limit] + "..."
