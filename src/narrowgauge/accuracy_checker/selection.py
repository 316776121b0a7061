"""Chooses among a config's launchers, and finds their model files."""

from collections.abc import Callable, Sequence
from pathlib import Path

from narrowgauge.accuracy_checker.config import ModelLauncher, Pipeline
from narrowgauge.accuracy_checker.launchers import OWN_RUNTIMES
from narrowgauge.errors import ModelError, OptionError


def _prefer(
    targets: Sequence[ModelLauncher], test: Callable[[ModelLauncher], bool]
) -> Sequence[ModelLauncher]:
    return list(filter(test, targets)) or targets


def narrow(
    targets: Sequence[ModelLauncher], model: Path | None, runtime: str | None, device: str | None
) -> Sequence[ModelLauncher]:
    """Keep the launchers that suit the user's choices best. A choice that none suits overrides."""
    if model is not None:
        # The format comes before the runtime, since the preprocessing belongs to the file.
        suffix = model.suffix.lower()
        targets = _prefer(targets, lambda target: target.launcher.model_suffix == suffix)
        targets = _prefer(
            targets, lambda target: Path(target.launcher.model or "").name == model.name
        )
        targets = _prefer(targets, lambda target: target.name == model.stem)
        runtime = runtime or OWN_RUNTIMES.get(suffix)
    targets = _prefer(targets, lambda target: target.launcher.runtime == runtime)
    device = (device or "cpu").lower()
    # Each model keeps a launcher, whichever device it is for.
    return [
        target
        for target in targets
        if target
        in _prefer(_siblings(target, targets), lambda one: one.launcher.device.lower() == device)
    ]


def _siblings(target: ModelLauncher, targets: Sequence[ModelLauncher]) -> list[ModelLauncher]:
    return [other for other in targets if other.model_entry is target.model_entry]


def _model_paths(target: ModelLauncher, folders: Sequence[Path]) -> list[Path]:
    """List the paths at which a launcher's model may be."""
    launcher = target.launcher
    if launcher.model:
        return [folder / Path(launcher.model).expanduser() for folder in folders]
    return [folder / f"{target.name}{launcher.suffix}" for folder in folders]


def _find_model(target: ModelLauncher, folders: Sequence[Path], search: bool) -> Path | None:
    """Find a launcher's model. With `search`, look through the folder if it is not in its place."""
    paths = _model_paths(target, folders)
    existing = next((path for path in paths if path.is_file()), None)
    if existing or target.launcher.model or not search:
        return existing
    files = sorted(folders[0].rglob(paths[0].name))
    files = files or sorted(folders[0].glob(f"*{target.launcher.suffix}"))
    # VOC and CVAT annotations are .xml files too.
    files = [file for file in files if file.suffix != ".xml" or file.with_suffix(".bin").exists()]
    if len(files) > 1:
        raise OptionError(
            f"{folders[0]} holds several models for {target.name}: "
            f"{', '.join(map(str, files))}. Name one as MODEL."
        )
    return files[0] if files else None


def with_models(
    pipelines: Sequence[Pipeline], model: Path | None, folders: Sequence[Path], search: bool
) -> list[tuple[Pipeline, Path]]:
    """Pair the pipelines with their models, and prefer launchers whose files exist."""
    targets: Sequence[ModelLauncher] = list(
        dict.fromkeys(pipeline.target for pipeline in pipelines)
    )
    files = {target: model or _find_model(target, folders, search) for target in targets}
    runtimes = {target.launcher.runtime for target in targets if files[target]}
    targets = _prefer(targets, lambda layer: layer.launcher.runtime in runtimes)
    absent = [target for target in targets if not any(map(files.get, _siblings(target, targets)))]
    if absent:
        sought = ", ".join(
            f"{_model_paths(target, folders)[0]} ({target.launcher.place})" for target in absent
        )
        raise ModelError(
            f"Found no model at {sought}. Name the file as MODEL, or its folder with --models."
        )
    targets = [target for target in targets if files[target]]
    if len(runtimes) > 1 or any(len(_siblings(target, targets)) > 1 for target in targets):
        choices = "".join(f"\n  {target}" for target in targets)
        raise OptionError(
            "Several launchers could run. Choose one by naming MODEL, or with --runtime, "
            f"--target-framework or --target-tags:{choices}"
        )
    return [
        (pipeline, file)
        for pipeline in pipelines
        if pipeline.target in targets and (file := files[pipeline.target])
    ]


def runtime_for(target: ModelLauncher, model: Path, wished: str | None) -> str:
    """Choose the user's runtime, else the launcher's if it reads the file, else the format's."""
    launcher, suffix = target.launcher, model.suffix.lower()
    if suffix != launcher.model_suffix and not target.is_requested:
        raise OptionError(
            f"The launcher at {launcher.place} is for a {launcher.model_suffix} file, so its "
            f"preprocessing may not suit {model.name}. If it does, give --target-framework "
            f"{launcher.framework}; if not, add a launcher for {suffix} files."
        )
    own = launcher.runtime if launcher.runs(suffix) else OWN_RUNTIMES.get(suffix, launcher.runtime)
    return wished or own
