"""The errors that narrowgauge raises. Each message names the cause and any fix."""


class NarrowgaugeError(Exception):
    """The base of all our errors. For bad input, the command exits with 2."""


class ModelError(NarrowgaugeError):
    """The model is missing, damaged, or cannot be used for the job."""


class RuntimeLostError(ModelError):
    """The runtime crashed or hung, and its sessions are gone."""


class DataError(NarrowgaugeError):
    """The samples, labels or preprocessing cannot be read or do not fit the model."""


class OptionError(NarrowgaugeError):
    """An argument, flag or settings file has a value that cannot be used."""


class MissingExtraError(NarrowgaugeError):
    """The job needs an optional dependency that is not installed."""


class InternalError(NarrowgaugeError):
    """A fault in narrowgauge itself, not in what it was given. The command exits with 3."""
