"""Where a calibrated model goes, with its plan and the files that go with it."""

import logging
import shutil
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import NamedTuple, Protocol, Self

from narrowgauge.delivery import Delivery, Origin, Output
from narrowgauge.files import bytes_in_folder
from narrowgauge.formats import transformers_js
from narrowgauge.formats.companions import companion_files
from narrowgauge.formats.detection import SUFFIXES
from narrowgauge.formats.folder import names_in
from narrowgauge.layouts import conventions_of
from narrowgauge.platforms.choice import WEB
from narrowgauge.search.recipes import Recipe


class Written(NamedTuple):
    """A model that has taken its place."""

    model: Path
    plan: Path
    size: int
    """The bytes of the model and its weights alone."""


class RecipeWriter(Protocol):
    """Writes the model and the plan of a Recipe."""

    def plan_json(self, recipe: Recipe) -> str: ...

    def write(self, recipe: Recipe, path: Path) -> None: ...


@dataclass(frozen=True)
class Destination:
    """A model file, or a folder that gets the original's configs and tokenizer too."""

    delivery: Delivery
    output: Output
    companions: Mapping[str, Path] = field(default_factory=dict)
    """The files to copy, by their names within the folder."""
    model_name: str = ""
    """The model's file, for a folder that holds just one."""
    sidecars: Mapping[str, Path] = field(default_factory=dict)
    """The files to copy beside the model, by what follows its name in theirs."""
    texts: Mapping[str, str] = field(default_factory=dict)
    """The files to write beside the model, by their names."""
    renamed: Mapping[str, str] = field(default_factory=dict)
    """The names that a folder's model files get, where they are not the original's."""

    @property
    def earlier_files(self) -> list[Path]:
        """List what lies at the model's path and at the plan's."""
        paths = self.output.path / self.model_name, self.output.plan
        return [path for path in paths if path.exists()]

    def marked(self, word: str, folder: Path | None = None) -> Self:
        """Return NAME.word, beside this place or in another folder, or a free name like it."""
        output = self.output.marked(word, folder)
        return replace(self, output=self.delivery.reserve_or_beside(output))

    def if_free(self, word: str) -> Self:
        """Return this place if nothing lies there, or else a free one that is marked so."""
        if not self.output.is_taken:
            return self
        return replace(self, output=self.delivery.reserve(self.output.free_neighbour(word)))

    def deliver(self, calibrator: RecipeWriter, recipe: Recipe) -> Written:
        """Write a Recipe's model and its plan, both or neither."""
        return self.write(partial(calibrator.write, recipe), calibrator.plan_json(recipe))

    def write(self, write_model: Callable[[Path], None], plan_json: str | None = None) -> Written:
        """Write a model, with its companions if it is a folder."""
        size = 0

        def write_all(draft: Path) -> None:
            nonlocal size
            model = draft / self.model_name
            model.parent.mkdir(parents=True, exist_ok=True)
            write_model(model)
            size = bytes_in_folder(draft.parent)
            for old, new in self.renamed.items():
                (draft / new).parent.mkdir(exist_ok=True)
                (draft / old).rename(draft / new)
            copies = {draft / name: file for name, file in self.companions.items()}
            copies |= {Path(f"{model}{ending}"): file for ending, file in self.sidecars.items()}
            for copy, file in copies.items():
                copy.parent.mkdir(parents=True, exist_ok=True)
                try:
                    shutil.copyfile(file, copy)
                except FileNotFoundError:  # the finished model is worth more than this file
                    logging.getLogger(__name__).warning("%s is gone, so the output lacks it.", file)
            for name, text in self.texts.items():
                model.with_name(name).write_text(text, encoding="utf-8")
            if self.output.is_folder:
                transformers_js.update_config(draft)

        output = self.delivery.deliver(self.output, write_all, plan_json)
        return Written(output.path / self.model_name, output.plan, size)


def destination_of_file(
    delivery: Delivery,
    target: Path,
    origin: Origin,
    model: Path,
    root: Path | None,
    platform: str,
    samples: Iterable[object] = (),
    has_plan: bool = False,
) -> Destination:
    """Return the Destination of a model file, whose float original is `model`.

    `root` is the original's folder, if its configs are to go with it. `target` then lies in the
    output folder as `model` does in that one. `samples` are the paths of data, which stay out.
    """
    conventions = conventions_of(model)
    sidecars = conventions.sidecars
    if root is None:
        output = Output(target, origin, has_plan=has_plan)
        output = replace(output, shares_its_stem=_shares_its_stem(output))
        # One that lies there already, as in the float model's own folder, is the user's.
        wanted = conventions.beside_ir if target.suffix == SUFFIXES["openvino"] else {}
        texts = {name: text for name, text in wanted.items() if not target.with_name(name).exists()}
        return Destination(delivery, output, sidecars=sidecars, texts=texts)
    within = model.relative_to(root)
    output = Output(
        target.parents[len(within.parts) - 1], origin, is_folder=True, has_plan=has_plan
    )
    companions = companion_files(root, names_in(root), model, samples)
    name = within.as_posix()
    if platform == WEB and "config.json" in companions:
        name = transformers_js.default_name("model.onnx")
    return Destination(delivery, output, companions, name, sidecars)


def names_for(platform: str | None, files: Iterable[str]) -> dict[str, str]:
    """Return the names by which this platform's library loads a folder's model files."""
    return {name: transformers_js.default_name(name) for name in files} if platform == WEB else {}


def origin_of_applied(model_sha256: str, plan: Path, output: Path) -> Origin:
    """Let `apply` replace a calibrated model only from that model's own plan."""
    names = {f"{output.stem}.plan.json", f"{output.name}.plan.json"}
    is_own = plan.name in names and plan.parent.resolve() == output.parent.resolve()
    return Origin("calibrate" if is_own else "apply", model_sha256)


def _shares_its_stem(output: Output) -> bool:
    """Say whether a model of another format has this name, so that the plans must differ."""
    if replace(output, shares_its_stem=True).plan.exists():
        return True
    others = (output.path.with_suffix(suffix) for suffix in SUFFIXES.values())
    return output.plan.exists() and not output.path.exists() and any(map(Path.exists, others))
