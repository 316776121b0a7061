"""Opens `data`, whatever it is, as samples for one model."""

import logging
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np

from narrowgauge import formats, hub, plugins
from narrowgauge.data import (
    audio,
    companions,
    folders,
    numpy_files,
    preprocess_spec,
    streams,
    unpacking,
)
from narrowgauge.data.annotations import lists
from narrowgauge.data.arrays import ArraySamples
from narrowgauge.data.arrow_tables import ARROW_SUFFIXES, ArrowTable, open_table
from narrowgauge.data.audio_files import AUDIO_SUFFIXES
from narrowgauge.data.audio_samples import AudioSamples, audio_port, takes_signal
from narrowgauge.data.audio_spec import chosen_features
from narrowgauge.data.columns import group_column
from narrowgauge.data.dataset import Dataset, report_skipped
from narrowgauge.data.fitting import image_layout
from narrowgauge.data.image_files import IMAGE_SUFFIXES, decode_pillow, find_files, find_images
from narrowgauge.data.image_processor import processor_step
from narrowgauge.data.image_steps import Step, UserStep
from narrowgauge.data.images import ImageSamples, image_port
from narrowgauge.data.iterables import gather
from narrowgauge.data.label_values import (
    OutputContent,
    are_transcriptions,
    model_gives,
    plain_labels,
    settle_labels,
)
from narrowgauge.data.preprocessing import Preprocessing
from narrowgauge.data.samples import Boxes, Mask, Samples, TargetImage
from narrowgauge.data.shapes import Shapes
from narrowgauge.data.spool import Spool
from narrowgauge.data.tables import SAMPLE_SUFFIXES, TextTable, from_arrow, number
from narrowgauge.data.text_tables import TEXT_SUFFIXES, read_texts
from narrowgauge.data.texts import Texts, TextSamples
from narrowgauge.data.tokenizer import load_tokenizer
from narrowgauge.data.tokenizing import QUESTION_LENGTH, USUAL_LENGTH, TextEncoder
from narrowgauge.errors import DataError, OptionError
from narrowgauge.execution.timing_inputs import SampleOpener
from narrowgauge.files import PathLike, locate
from narrowgauge.graph.tensor import Port
from narrowgauge.layouts import Conventions, class_names_of, conventions_of
from narrowgauge.options.groups import Data, DataOptions, ModelOptions
from narrowgauge.scratch import scratch_folder

NUMPY_SUFFIXES = (".npz", ".npy")
_MOST_ILLUSTRATIONS = 4
"""A data set's README may have so many images, which are no samples."""
EMBEDDING_WIDTH = 32
"""An output at least this wide is taken for an embedding rather than a pair's scores."""


@contextmanager
def open_samples(
    data: Data,
    ports: Sequence[Port],
    model_path: PathLike | None,
    options: DataOptions,
    shapes: Mapping[str, Sequence[int | None]] | None = None,
    outputs: Sequence[Port] = (),
) -> Iterator[Dataset]:
    """Open the data as samples for these inputs.

    Any process gets the same ones in the same order.
    """
    state = _state_of_streams(ports, outputs, options)
    taken = ports if state is None else streams.sequence_ports(ports, state)
    opener = _Opener(taken, outputs, model_path, shapes or {}, options)
    with opener.resources, opener.open(data if state is None else streams.by_sample(data)) as read:
        samples = (
            read if state is None else streams.Streams(read, ports, outputs, state, shapes or {})
        )
        report_skipped(samples)
        _name_groups(samples, options)
        gives = model_gives(ports, outputs)
        if isinstance(samples, TextSamples) and gives is OutputContent.SEQUENCE:
            gives = OutputContent.OTHER  # a number beside a text is its score or its class
        names = partial(class_names_of, model_path)
        settle_labels(samples, names, _class_count(outputs), options.label_offset, gives)
        samples.files += opener.files
        samples.load(0)  # whatever does not fit the model shows before any work is done
        yield samples


def sample_opener(data: Data | None, model: PathLike, options: ModelOptions) -> SampleOpener | None:
    """Return what opens the data, if there is any, once the inputs' shapes are known."""
    if data is None:
        return None

    def opener(ports: Sequence[Port], shapes: Shapes) -> AbstractContextManager[Samples]:
        is_stream = options.stream or options.state
        outputs = formats.load(locate(model, "model"), options.weights).outputs if is_stream else ()
        return open_samples(data, ports, model, options, shapes or None, outputs)

    return opener


def holds_arrays(data: object) -> bool:
    """Say whether the data is a model's inputs themselves, which only a single file takes."""
    if isinstance(data, str | os.PathLike):
        return Path(data).suffix.lower() in NUMPY_SUFFIXES
    return isinstance(data, np.ndarray | Mapping)


def _state_of_streams(
    inputs: Sequence[Port], outputs: Sequence[Port], options: DataOptions
) -> Mapping[str, str] | None:
    """Return the ports that carry a stream's state, or None where the samples are no streams."""
    if (given := options.state) and not streams.is_reset(given):
        return streams.named_state(given, inputs, outputs)
    return streams.state_ports(inputs, outputs) if options.stream else None


def _name_groups(samples: Dataset, options: DataOptions) -> None:
    if options.group_column is not None and not samples.named_groups:
        raise DataError(
            "--group-column needs a text table, a label list or an .npz file that has it. "
            "Give one, or use --group-by folder."
        )
    if options.group_by:
        if not samples.sample_files:
            raise OptionError(
                "--group-by folder needs a file for each sample. Use --group-column for this data."
            )
        samples.named_groups.append([file.parent.resolve() for file in samples.sample_files])


def _class_count(outputs: Sequence[Port]) -> int | None:
    sizes = [size for size in (outputs[0].shape or ())[1:] if size != 1] if outputs else []
    return sizes[0] if len(sizes) == 1 else None


def _with_listing(samples: Dataset, listing: folders.Listing) -> Dataset:
    samples.class_names = listing.class_names
    samples.skipped += listing.skipped
    samples.files += listing.label_files
    if listing.groups is not None:
        samples.named_groups.append([listing.groups.get(file) for file in samples.sample_files])
    return samples


@dataclass
class _Opener:
    """Chooses the reader for the data, and collects the files that it reads."""

    ports: Sequence[Port]
    outputs: Sequence[Port]
    model: PathLike | None
    shapes: Mapping[str, Sequence[int | None]]
    options: DataOptions
    files: list[Path] = field(default_factory=list)
    resources: ExitStack = field(default_factory=ExitStack)

    def open(self, data: Data) -> Dataset:
        if (reader := self.options.reader) is not None:
            function = self._plugin(reader, "reader")
            source = self._path(data, "data") if isinstance(data, str | os.PathLike) else data
            with plugins.blamed("The reader", DataError):
                return self._from_objects(function(source))
        if not isinstance(data, str | os.PathLike):
            return self._from_objects(data)
        path = self._path(data, "data")
        suffix = "" if path.is_dir() else path.suffix.lower()
        if suffix in NUMPY_SUFFIXES:
            group = None if self._label_list else self.options.group_column
            samples = numpy_files.open_numpy_file(path, self.ports, self._steps(), group)
            return self._labelled(samples)
        if table := self._table_at(path):
            return self._from_table(table)
        if self._holds_audio(path):
            find_clips = partial(audio.find_clips, scratch=self._scratch)
            return self._from_clips(partial(self._listed, path, find_clips))
        if suffix in TEXT_SUFFIXES:
            return self._from_text_file(path)
        if path.is_dir() and (files := find_files(path, NUMPY_SUFFIXES)) and not find_images(path):
            return self._from_array_files(files)
        if path.is_dir() or suffix in (*IMAGE_SUFFIXES, *folders.YAML_SUFFIXES):
            return self._from_images(path)
        suffixes = ", ".join((*NUMPY_SUFFIXES, *TEXT_SUFFIXES, *ARROW_SUFFIXES))
        raise DataError(
            f"Cannot tell what {path} holds. Give a folder of images or audio, a data.yaml, or a "
            f"file ending in {suffixes}; or read it with --reader."
        )

    def _path(self, source: PathLike, what: str) -> Path:
        on_hub = os.fspath(source).startswith(hub.PREFIX)
        path = locate(source, what, DataError) if on_hub else Path(source).expanduser()
        if not os.fspath(source) or not path.exists():
            raise DataError(f"The {what} path {source} does not exist. Check it.")
        self.files.append(path)
        return path

    def _plugin(self, reference: Any, what: str) -> Callable[..., Any]:
        self.files += filter(None, [plugins.source_file(reference)])
        return plugins.load_function(reference, what)

    @cached_property
    def _conventions(self) -> Conventions:
        conventions = conventions_of(self.model)
        self.files += conventions.files
        return conventions

    @property
    def _unlabelled(self) -> bool:
        labels = self.options.labels
        return isinstance(labels, str) and labels.lower() == "none"

    @cached_property
    def _label_list(self) -> TextTable | None:
        labels = self.options.labels
        if self._unlabelled or not isinstance(labels, str | os.PathLike):
            return None
        path = self._path(labels, "labels")
        if path.suffix.lower() in NUMPY_SUFFIXES:
            return None
        return lists.read_label_table(path, self._columns)

    @property
    def _columns(self) -> lists.Columns:
        return lists.Columns(self.options.label_column, self.options.group_column)

    def _from_array_files(self, files: list[Path]) -> Dataset:
        table, group = self._label_list, self.options.group_column
        if table is None or not folders.names_files(table, files):
            own = None if table else group
            samples = numpy_files.open_numpy_folder(files, self.ports, self._steps(), own)
            return self._labelled(samples)
        listing = folders.with_label_list(files, table, self._columns)
        samples = numpy_files.open_numpy_folder(listing.images, self.ports, self._steps(), None)
        samples.labels = listing.labels
        return _with_listing(samples, listing)

    def _table_at(self, path: Path) -> ArrowTable | None:
        """Open the Parquet or Arrow here, unless it only lies beside the samples' own files."""
        own_files = find_files(path, SAMPLE_SUFFIXES) if path.is_dir() else []
        return None if len(own_files) > _MOST_ILLUSTRATIONS else open_table(path)

    def _from_table(self, table: ArrowTable) -> Dataset:
        """Open a Parquet or Arrow table: its images or audio, or else its texts."""
        self.files += table.files
        classes = class_names_of(self.model)
        takes_media = self._takes_images or any(map(takes_signal, self.ports))
        if not (takes_media and table.media_columns()):
            return self._from_text_file(from_arrow(table, classes))
        if self.options.labels is not None and not self._unlabelled:
            raise OptionError(
                f"The labels are a column of {table.path}. Give --label-column, not --labels."
            )
        columns = self._columns._replace(label="none") if self._unlabelled else self._columns
        unpacked = partial(unpacking.unpack_table, table, self._scratch(), columns, classes)
        if unpacking.holds_audio(table):
            return self._from_clips(unpacked)
        return self._marked(self._from_listing(unpacked()))

    def _scratch(self) -> Path:
        return self.resources.enter_context(scratch_folder())

    @property
    def _takes_images(self) -> bool:
        return any(len(port.shape or ()) == 4 and image_layout(port) for port in self.ports)

    def _holds_audio(self, path: Path) -> bool:
        if not path.is_dir():
            # To a model that takes tokens, a table of transcripts is text.
            is_clip = path.suffix.lower() in AUDIO_SUFFIXES
            return is_clip or (any(map(takes_signal, self.ports)) and audio.is_audio(path))
        if not (clips := len(find_files(path, AUDIO_SUFFIXES))):
            return False
        # Arrays or images for each clip were made from it. A few are a cover or a cache.
        return clips > max(len(find_files(path, NUMPY_SUFFIXES)), len(find_images(path)))

    def _from_clips(self, list_clips: Callable[[], folders.Listing]) -> Dataset:
        if self.options.stream or self.options.state:
            raise OptionError(
                "A stream needs its steps as arrays. Cut each clip into steps with --reader."
            )
        ports = [self._deployed(port) for port in self.ports]
        audio_port(ports)  # a model that takes no audio needs no advice on --preprocess
        features, config = chosen_features(self.options.preprocess, self.model)
        self.files += filter(None, [config])
        listing = list_clips()
        are_transcribed = not listing.class_names and are_transcriptions(
            listing.labels or (),
            model_gives(self.ports, self.outputs),
            partial(class_names_of, self.model),
        )
        samples = AudioSamples(listing.images, listing.labels, features, ports, are_transcribed)
        return self._marked(_with_listing(samples, listing))

    def _from_images(self, path: Path) -> Dataset:
        return self._marked(self._from_listing(self._listed(path, folders.list_images)))

    def _listed(self, path: Path, list_files: Callable[..., folders.Listing]) -> folders.Listing:
        labels = None if self._unlabelled else self.options.labels
        file = self._path(labels, "labels") if isinstance(labels, str | os.PathLike) else None
        by_name = file is not None and file.suffix.lower() not in NUMPY_SUFFIXES
        find = self.options.labels is None
        listing = list_files(path, file if by_name else None, self._columns, find=find)
        if not by_name:
            listing.labels = self._labels_in_order(len(listing.images), listing.labels)
        return listing

    def _marked(self, samples: Dataset) -> Dataset:
        """Note whether the labels were found beside the data, without the user asking for them."""
        about_labels = self.options.labels, self.options.label_column, self.options.label_offset
        samples.labels_unasked = all(option is None for option in about_labels)
        return samples

    def _from_listing(self, listing: folders.Listing) -> Dataset:
        spatial = (isinstance(label, Boxes | Mask | TargetImage) for label in listing.labels or ())
        steps = self._image_steps(is_traced=any(spatial))
        samples = ImageSamples(listing.images, listing.labels, decode_pillow, steps, self.ports)
        return _with_listing(samples, listing)

    def _from_text_file(self, source: Path | TextTable) -> Dataset:
        if self._takes_images:
            path = source.path if isinstance(source, TextTable) else source
            raise DataError(
                f"{path} is text, but the model takes images. Give their folder as --data, and "
                "a list or annotation file as --labels."
            )
        given = self.options
        columns = given.text_column, given.pair_column, given.label_column
        texts = read_texts(source, *columns, given.group_column)
        return self._marked(self._from_texts(texts))

    def _from_texts(self, texts: Texts) -> Dataset:
        ports, conventions = [self._deployed(port) for port in self.ports], self._conventions
        if conventions.text_encoder and self.options.tokenizer is None:
            return self._labelled(TextSamples(texts, conventions.text_encoder(ports), False))
        if (place := companions.locate_tokenizer(self.model, self.options.tokenizer)) is None:
            raise OptionError(
                "The data is text, and no tokenizer.json lies beside the model. Give --tokenizer."
            )
        self.files += [place] if place.is_file() else []
        usual = QUESTION_LENGTH if texts.are_questions else USUAL_LENGTH
        encoder = TextEncoder(
            load_tokenizer(place),
            ports,
            self.outputs,
            self.options.max_length,
            usual,
            conventions.text_rules,
        )
        return self._labelled(TextSamples(texts, encoder, self._pairs_run_separately(texts)))

    def _pairs_run_separately(self, texts: Texts) -> bool:
        if pairs := self.options.pairs or self._conventions.pairs:
            return pairs == "separate"
        if texts.are_questions or any("start" in port.name.lower() for port in self.outputs):
            return False
        if self.outputs and (shape := self.outputs[0].shape):
            return len(shape) > 1 and (shape[-1] or EMBEDDING_WIDTH) >= EMBEDDING_WIDTH
        scores = (number(str(label)) for label in texts.labels or ())
        return not texts.labels or any(score is not None and score % 1 for score in scores)

    def _from_objects(self, data: Any) -> Dataset:
        spool = self.resources.enter_context(closing(Spool()))
        gathered = gather(data, self.ports, spool)
        if gathered.images:
            labels = self._labels_in_order(len(gathered.images), gathered.labels)
            return self._from_listing(folders.Listing(gathered.images, labels))
        if gathered.texts:
            names = [f"sample {index}" for index in range(len(gathered.texts))]
            return self._from_texts(Texts(gathered.texts, names, gathered.labels))
        samples = ArraySamples(
            len(gathered.arrays),
            lambda index: {name: spool.get(slot) for name, slot in gathered.arrays[index].items()},
            self.ports,
            self._image_steps() if gathered.has_pillow_images else self._steps(),
        )
        samples.labels = gathered.labels
        return self._labelled(samples)

    def _labelled(self, samples: Dataset) -> Dataset:
        self.resources.push(samples)
        samples.labels = self._labels_in_order(len(samples), samples.labels)
        if (table := self._label_list) and not samples.named_groups:
            column = group_column(table, self._columns.group)
            samples.named_groups += [] if column is None else [table.cells(column)]
        return samples

    def _labels_in_order(self, count: int, own: Sequence[Any] | None) -> list[Any] | None:
        """Return the labels of the `labels` option, which replace the data's own."""
        given = self.options.labels
        if given is None or self._unlabelled:
            return None if own is None or self._unlabelled else list(own)
        if not isinstance(given, str | os.PathLike):
            return plain_labels(lists.check_count(list(given), count, "`labels`"))
        if self._label_list:
            return lists.labels_in_order(self._label_list, self._columns, count)
        path = self._path(given, "labels")
        return lists.check_count(numpy_files.read_labels(path, self.resources), count, path)

    def _deployed(self, port: Port) -> Port:
        """Return the port with the sizes of `--shape`, but the model's own batch."""
        shape = self.shapes.get(port.name)
        if not shape:
            return port
        return replace(port, shape=(port.shape[0] if port.shape else None, *shape[1:]))

    def _steps(self) -> list[Step] | None:
        return None if self.options.preprocess is None else self._image_steps()

    def _image_steps(self, is_traced: bool = False) -> list[Step]:
        """List the steps for images. `is_traced` says that labels must be mapped through them."""
        port = self._deployed(image_port(self.ports))
        spec = self.options.preprocess
        if spec is None:
            spec = self._implied_preprocessing(port)
        if callable(spec) or plugins.is_reference(spec):
            return [UserStep(self._plugin(spec, "preprocess function"))]
        file, written = preprocess_spec.split_config(os.fspath(spec))
        settings = preprocess_spec.parse(written)
        if file:
            self.files.append(companions.locate_processor(file))
            return [processor_step(self.files[-1], settings, image_layout(port), is_traced)]
        if size := self._conventions.image_size:
            settings["usual_size"] = size
        return Preprocessing(**settings).steps(image_layout(port))

    def _implied_preprocessing(self, port: Port) -> PathLike:
        """Return the preprocessing that the model's own files state."""
        log = logging.getLogger(__name__)
        if stated := self._conventions.preprocess or companions.find_processor(self.model):
            return stated
        if port.dtype == "uint8":
            log.warning("No --preprocess: the model takes uint8, so it gets RGB from 0 to 255.")
            return "raw"
        raise OptionError(
            "Images need --preprocess, since a model does not say how it was trained. Give "
            "imagenet (torchvision, timm), inception (−1 to 1), unit (0 to 1), raw (0 to 255), "
            "clip, yolo, yolox, steps such as resize=256,crop=224,scale=255, "
            "or a preprocessor_config.json."
        )
