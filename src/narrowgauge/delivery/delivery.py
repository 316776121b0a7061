"""Puts a command's outputs in their places, whole, without losing anything that lies there."""

import logging
import os
import shutil
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from narrowgauge.delivery import receipts, renaming
from narrowgauge.delivery.inputs import Inputs
from narrowgauge.delivery.output import Output, files_at
from narrowgauge.errors import OptionError
from narrowgauge.scratch import own_folder

Writer = Callable[[Path], object]
"""A function that writes an output at a path. Files such as weights may go beside it."""


class _PlaceTakenError(OptionError):
    """The output is finished, but cannot go to its place."""


class Delivery:
    """The outputs of one command.

    An output replaces only what narrowgauge wrote for the same model and nobody changed since.
    With `force` it replaces anything but an input.
    """

    def __init__(
        self, inputs: Iterable[object] = (), force: bool = False, model: object = None
    ) -> None:
        """Begin the delivery of a command that is about `model` and reads `inputs`."""
        self._inputs, self._force = Inputs(), force
        self._model = Path(os.path.realpath(model)) if isinstance(model, str | Path) else None
        self._inputs.add(inputs)
        self._reserved: dict[Output, object] = {}
        """For each reserved output, the state of its place at that time."""

    def protect(self, inputs: Iterable[object]) -> None:
        """Add inputs that came to light later, and refuse if one lies at a reserved place."""
        self._inputs.add(inputs)
        for output in self._reserved:
            self._refuse_inputs(output, output.paths)

    def reserve(self, output: Output) -> Output:
        """Refuse, before any work is done, an output that could not take its place."""
        for other in self._reserved:
            _refuse_overlap(output, other)
        self.check(output)
        self._reserved[output] = _state_of(output.paths)
        return output

    def check(self, output: Output) -> None:
        """Raise unless the output could take its place now."""
        _refuse_unwritable(output)
        self._refuse_loss(output, output.paths)

    def reserve_or_beside(self, output: Output) -> Output:
        """Reserve an output for work that is already done, or else a free place beside it."""
        try:
            return self.reserve(output)
        except _PlaceTakenError:
            return self.reserve(output.free_neighbour("new"))

    def deliver(self, output: Output, write: Writer, plan_json: str | None = None) -> Output:
        """Write an output and its plan, both or neither, and return where they went.

        If a reserved place has since been taken, the work goes beside it.
        """
        try:
            self._deliver(output, write, plan_json)
        except _PlaceTakenError as taken:
            if output not in self._reserved:
                raise
            output = output.free_neighbour("new")
            self._deliver(output, write, plan_json)
            cause = str(taken).rpartition(". ")[0]
            logging.getLogger(__name__).warning("%s. So %s was written.", cause, output.path)
        return output

    def _deliver(self, output: Output, write: Writer, plan_json: str | None) -> None:
        """Write to a staging folder, check the place once more, and rename the files into it."""
        _refuse_unwritable(output)
        maker = receipts.Maker.of(output, self._model)
        with _staging_folder(output) as staging:
            draft = staging / "new" / output.path.name
            (draft if output.is_folder else draft.parent).mkdir(parents=True)
            write(draft)
            # The named one goes last, so that whoever waits for it finds the others in place.
            drafts = sorted(draft.parent.iterdir(), key=lambda path: path == draft)
            fingerprints = receipts.fingerprints_of(drafts)
            if plan_json is not None:
                drafts.insert(0, draft.with_name(output.plan.name))
                drafts[0].write_bytes(receipts.plan_with_receipt(plan_json, maker, fingerprints))
            for file in files_at(draft.parent):
                with file.open("rb+") as handle:
                    os.fsync(handle.fileno())
            places = [output.path.with_name(path.name) for path in drafts]
            state_when_checked = _state_of(places)
            self._refuse_loss(output, places, same_as_new=fingerprints)
            try:
                _swap(staging, drafts, places, state_when_checked)
            except OSError as cause:  # a folder that is a mount point, for one
                raise _PlaceTakenError(_cannot_write(output, cause)) from cause
        if plan_json is None:
            receipts.keep_receipt(output, maker, fingerprints)

    def _refuse_inputs(self, output: Output, places: Iterable[Path]) -> None:
        for place in places:
            if source := self._inputs.lying_at(place):
                relation = f"holds the input {source}" if place.is_dir() else "is also an input"
                raise _PlaceTakenError(f"The output {place} {relation}. Choose another name.")
        if output.is_folder and (source := self._inputs.folder_around(output.path)):
            raise _PlaceTakenError(
                f"The output {output.path} overlaps the input {source}. Choose another name."
            )

    def _refuse_loss(
        self, output: Output, places: Sequence[Path], same_as_new: Collection[str] = ()
    ) -> None:
        """Raise unless all that lies at these places may be replaced."""
        self._refuse_inputs(output, places)
        makers, state = receipts.written_before(output), _state_of(output.paths)
        maker = receipts.Maker.of(output, self._model)
        # --force is for what the user saw there, and not for what was saved during the run.
        is_forced = self._force and self._reserved.get(output, state) == state
        for place in places:
            # Any file in a folder of samples may be one of them, unless it is a model.
            is_among_inputs = not output.origin and self._inputs.folder_around(place)
            for file in () if is_forced and not is_among_inputs else files_at(place):
                fingerprint = receipts.fingerprint(file, place)
                earlier = makers.get(fingerprint)
                if (earlier and maker.may_replace(earlier)) or fingerprint in same_as_new:
                    continue
                if is_among_inputs:
                    raise _PlaceTakenError(
                        f"The output {file} lies among the inputs. Choose another name."
                    )
                history = "narrowgauge did not write it, or it was changed since"
                if earlier:
                    history = "it was written for another model, or by another command"
                raise _PlaceTakenError(
                    f"{file} would be lost, and {history}. Choose another name, or add --force."
                )


def _refuse_overlap(first: Output, second: Output) -> None:
    for outer, inner in ((first, second), (second, first)):
        if inner.path.resolve().is_relative_to(outer.path.resolve()):
            raise OptionError(
                f"{outer.path} is for one output alone, and {inner.path} would go there too. "
                "Put it beside it."
            )


def _refuse_unwritable(output: Output) -> None:
    for path in output.paths:
        wants_folder = output.is_folder and path == output.path
        if path.is_dir() and not wants_folder:
            raise _PlaceTakenError(f"The output {path} is a folder. Name a file.")
        if path.exists() and not path.is_dir() and wants_folder:
            raise _PlaceTakenError(f"The output {path} is a file. Name a folder.")
        if path.exists() and not (path.is_dir() or path.is_file()):
            raise OptionError(f"The output {path} is a device or a pipe. Name a file.")
    folder = next(parent for parent in output.path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise OptionError(f"Cannot write {output.path}: {folder} is not a writable folder.")


@contextmanager
def _staging_folder(output: Output) -> Iterator[Path]:
    """Yield a hidden folder beside the output, since only a rename within one disk is atomic."""
    staging = None
    try:
        output.path.parent.mkdir(parents=True, exist_ok=True)
        staging = own_folder(output.path.parent, ".narrowgauge", may_remove=renaming.undo)
        yield staging
    except OSError as cause:
        raise OptionError(_cannot_write(output, cause)) from cause
    finally:
        if staging is not None and renaming.undo(staging):
            shutil.rmtree(staging, ignore_errors=True)


def _cannot_write(output: Output, cause: OSError) -> str:
    return f"Cannot write {output.path}: {cause.strerror or cause}. Choose another place for it."


def _state_of(places: Iterable[Path]) -> list[tuple[int, int, int]]:
    """Return what changes when a file at these places is added, removed, replaced or edited."""
    statuses = (file.lstat() for place in places for file in files_at(place))
    return [(status.st_ino, status.st_size, status.st_mtime_ns) for status in statuses]


def _swap(
    staging: Path, drafts: Sequence[Path], places: Sequence[Path], state_when_checked: object
) -> None:
    """Move the drafts to their places, unless what lies there has changed since it was checked."""
    changed = _PlaceTakenError(f"{places[-1]} changed while it was being replaced. Try again.")
    for draft, place in zip(drafts, places, strict=True):
        if place.exists():
            shutil.copymode(place, draft)  # what the user made private stays so
    if len(places) == 1 and not places[0].is_dir():
        if _state_of(places) != state_when_checked:
            raise changed
        drafts[0].replace(places[0])
        return
    (staging / "old").mkdir()
    moves_out = [(p, staging / "old" / p.name) for p in places if os.path.lexists(p)]
    moves_in = list(zip(drafts, places, strict=True))
    with renaming.all_or_nothing(staging, [*moves_out, *moves_in]):
        for place, aside in moves_out:
            place.rename(aside)
        # Nobody can save into the old folder any more, so this look is final.
        if _state_of(aside for _, aside in moves_out) != state_when_checked:
            raise changed
        for draft, place in moves_in:
            if os.path.lexists(place):
                raise changed
            draft.rename(place)
