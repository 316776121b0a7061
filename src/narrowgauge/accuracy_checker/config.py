"""Reads a config and its definitions into validated pipelines."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from narrowgauge.accuracy_checker import tables
from narrowgauge.accuracy_checker.adapters import Adapter
from narrowgauge.accuracy_checker.datasets import DatasetEntry, parse_dataset
from narrowgauge.accuracy_checker.document import Place, Section, read_document
from narrowgauge.accuracy_checker.entries import Parser
from narrowgauge.accuracy_checker.launchers import FOREIGN_FRAMEWORKS, LAUNCHERS, Launcher
from narrowgauge.errors import OptionError
from narrowgauge.files import locate

USUAL_DEFINITIONS = "dataset_definitions.yml"


@dataclass(frozen=True, eq=False)
class ModelLauncher:
    """One launcher of one model."""

    name: str
    launcher: Launcher
    section: Section = field(repr=False)
    model_entry: Section = field(repr=False)
    is_requested: bool = False
    """Whether the user chose it, by its framework or its tags."""

    def __str__(self) -> str:
        tags = f", tags {', '.join(self.launcher.tags)}" if self.launcher.tags else ""
        return f"{self.launcher.place}: {self.name}, {self.launcher.framework}{tags}"


@dataclass(frozen=True, eq=False)
class Pipeline:
    """One launcher of one model, with its adapter and one dataset."""

    target: ModelLauncher
    adapter: Adapter
    dataset: DatasetEntry


class CheckerConfig:
    """A config file. `targets` and `pipelines` collect its problems, and the latter raises them."""

    def __init__(self, file: Path, definitions: Path | None) -> None:
        self.file = file
        self.foreign: list[tuple[str, Place]] = []
        self._parser = Parser()
        self._root = read_document(file)
        if "evaluations" in self._root:
            raise OptionError(
                f"{self._root.place_of('evaluations')}: `evaluations` is not supported: it runs "
                "a custom evaluator's Python code. Only `models` entries are."
            )
        self._parser.only_keys(self._root, ("models", "global_definitions"), "a config")
        self._models = self._parser.sections(self._root, "models", required=True)
        self.definitions = definitions or self._own_definitions()
        self._defined = (
            read_document(self.definitions) if self.definitions else Section(self._root.place)
        )
        self._parser.only_keys(self._defined, ("datasets", "launchers"), "a definitions file")

    def _own_definitions(self) -> Path | None:
        """Find the definitions file the config names, or the usual one nearby if it needs one."""
        if named := self._root.get("global_definitions"):
            return locate(self.file.parent / str(named), "definitions file", OptionError)
        datasets = [
            section for model in self._models for section in Parser().sections(model, "datasets")
        ]
        if all("annotation_conversion" in dataset for dataset in datasets):
            return None
        folder = self.file.resolve().parent
        nearby = (folder / USUAL_DEFINITIONS, folder.parent / USUAL_DEFINITIONS)
        return next((file for file in nearby if file.is_file()), None)

    def _over_definition(self, section: Section, kind: str, key: str) -> Section:
        """Merge a section over the definition with the same value for this key, if there is one."""
        for definition in self._parser.sections(self._defined, kind):
            if definition.get(key) == section.get(key):
                return section.over(definition)
        return section

    def targets(self, framework: str | None, tags: Sequence[str]) -> list[ModelLauncher]:
        """List the launchers that suit this framework and these tags."""
        if framework is not None and framework not in LAUNCHERS:
            raise OptionError(
                f"The framework {framework} is not supported. Use one of: {', '.join(LAUNCHERS)}."
            )
        every = [target for model in self._models for target in self._targets_of(model)]
        chosen = [
            target
            for target in every
            if (framework is None or type(target.launcher) is LAUNCHERS[framework])
            and (not tags or set(tags) & set(target.launcher.tags))
        ]
        if not every:
            for name, place in self.foreign:
                self._parser.note(
                    place, f"the framework `{name}` is not supported. Use: {', '.join(LAUNCHERS)}."
                )
        if not chosen:
            self._parser.finish()
            choices = "".join(f"\n  {target}" for target in every)
            raise OptionError(f"No launcher has that framework and those tags. There are:{choices}")
        return [replace(target, is_requested=bool(framework or tags)) for target in chosen]

    def _targets_of(self, model: Section) -> Iterator[ModelLauncher]:
        """Yield a model's launchers, and note those of frameworks that we do not run."""
        self._parser.only_keys(model, ("name", "launchers", "datasets"), "a model entry")
        for own in self._parser.sections(model, "launchers", required=True):
            section = self._over_definition(own, "launchers", "framework")
            framework = str(section.get("framework"))
            if framework in FOREIGN_FRAMEWORKS:
                self.foreign.append((framework, own.place_of("framework")))
                continue
            launcher = self._parser.typed(LAUNCHERS, section, "framework", "framework", ["adapter"])
            if launcher is None:
                self._pipeline_parts(section, model)  # so that its other problems are named too
            else:
                yield ModelLauncher(
                    str(model.get("name", self.file.stem)), launcher, section, model
                )

    def pipelines(self, targets: Sequence[ModelLauncher]) -> list[Pipeline]:
        """Pair each launcher with its datasets, and raise all problems found so far at once."""
        pipelines = [
            Pipeline(target, adapter, dataset)
            for target in targets
            for adapter, dataset in self._pipeline_parts(target.section, target.model_entry)
        ]
        self._parser.finish()
        return pipelines

    def _pipeline_parts(
        self, launcher: Section, model: Section
    ) -> list[tuple[Adapter, DatasetEntry]]:
        """Parse a launcher's adapter and each of its model's datasets."""
        adapter = None
        if "adapter" in launcher:
            adapter = self._parser.child(tables.ADAPTERS, launcher, "adapter", "adapter")
        else:
            self._parser.note(launcher.place, "the launcher needs an `adapter`.")
        datasets = [
            parse_dataset(self._parser, self._over_definition(own, "datasets", "name"), adapter)
            for own in self._parser.sections(model, "datasets", required=True)
        ]
        return [(adapter, dataset) for dataset in datasets if adapter and dataset]
