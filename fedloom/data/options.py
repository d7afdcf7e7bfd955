"""The options that say which data to read, and how to partition it among the clients."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from string import Formatter
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, PositiveFloat, TypeAdapter, field_validator, model_validator

from fedloom.core.errors import InputError
from fedloom.core.options import Choice, Location, Options, Python, Unused
from fedloom.data.kinds import TaskType
from fedloom.data.partition_options import Partition

Name = Annotated[str, BeforeValidator(lambda name: str(name) if isinstance(name, int | float) else name)]
"""A column or a label, which YAML may have read as a number."""
OutputColumn = Annotated[
    Name | Annotated[list[Name], Field(min_length=2)],
    Field(description="The column to predict. Or several: of 0 and 1 for several labels, else a regression's."),
]
TaskOfArrays = Annotated[TaskType | None, Field(description="Default: what the targets show.")]
Vocabulary = Annotated[int | None, Field(ge=1, description="How many ids there are, where the inputs are ids.")]
ScalePixels = Annotated[
    bool | None, Field(description="Divide the inputs by 255. Default: if they are images stored as bytes.")
]


def _resolve_tokenizer(given: Any) -> str:
    return str(given) if given == "characters" else _resolve_name_or_folder(given)


def _resolve_name_or_folder(given: Any) -> str:
    """A name on the hub as it is, or a folder's full path. It is a folder if that exists, or starts with . or ~."""
    if not isinstance(given, str | Path) or not given:
        raise ValueError("give a name or a folder")
    location: str = TypeAdapter(Location).validate_python(given)
    return location if str(given).startswith((".", "~")) or Path(location).exists() else str(given)


NameOrFolder = Annotated[str, BeforeValidator(_resolve_name_or_folder)]
"""A model on Hugging Face's hub, or the absolute path of a folder that holds one."""


class PublishedSource(Options):
    """The options of a source that downloads its data."""

    path: Location | None = Field(None, description="A folder, file or address to read instead of downloading.")


class Mnist(PublishedSource):
    """Handwritten digits: 60,000 to train on and 10,000 to test."""

    type: Literal["mnist"] = "mnist"


class FashionMnist(PublishedSource):
    """Ten kinds of clothing, in MNIST's shape."""

    type: Literal["fashion_mnist"] = "fashion_mnist"


class Cifar10(PublishedSource):
    """Colour photographs of 32×32 in ten classes: 50,000 to train on and 10,000 to test."""

    type: Literal["cifar10"] = "cifar10"


class Cifar100(PublishedSource):
    """Colour photographs of 32×32 in a hundred classes: 50,000 to train on and 10,000 to test."""

    type: Literal["cifar100"] = "cifar100"
    coarse: bool = Field(False, description="Predict the 20 superclasses instead.")


class Shakespeare(PublishedSource):
    """Tiny Shakespeare, a client per speaker: predict the character that follows 80 others."""

    type: Literal["shakespeare"] = "shakespeare"


class LeafSynthetic(Options):
    """LEAF's synthetic classification task. It is generated, so it needs no network."""

    type: Literal["leaf_synthetic"] = "leaf_synthetic"
    users: int = Field(1000, ge=1, le=100_000, description="How many users to generate.")


class FedproxSynthetic(Options):
    """Synthetic(α, β) of Li et al. 2020. It is generated, so it needs no network."""

    type: Literal["fedprox_synthetic"] = "fedprox_synthetic"
    alpha: float = Field(1.0, ge=0, description="How much the users' true models differ.")
    beta: float = Field(1.0, ge=0, description="How much the users' inputs differ.")
    users: int = Field(30, ge=1, le=10_000, description="How many users to generate.")


class Leaf(Options):
    """A data set in LEAF's JSON format, a client per user."""

    type: Literal["leaf"] = "leaf"
    path: Location = Field(description="The folder that holds train/ and test/, an archive of it, or one file.")
    clients: int | None = Field(None, ge=1, description="Train on a sample of this many users. Default: all.")
    classes: int | None = Field(
        None, ge=2, le=100_000, description="How many classes there are. Default: as the training files show."
    )


class TableFormat(Options):
    """The options for what a table's file may leave open."""

    column_names: list[Name] | None = Field(
        None, min_length=2, description="The names of all columns, for files without a header."
    )
    decimal: Literal[".", ","] | None = Field(
        None, description="The decimal mark, where the numbers themselves leave it open."
    )
    sheet: Name | None = Field(None, description="A workbook's sheet. Default: the one that has the columns.")


class TableSource(TableFormat):
    """The options of a source that reads tables."""

    path: Location = Field(description="A CSV, TSV, Parquet, JSON or Excel file, or a folder or archive of them.")


class OutputColumns(Options):
    """The options for what is predicted from a table."""

    output_column: OutputColumn
    task: Literal["classification", "multi_label", "regression"] | None = Field(
        None, description="Default: classification if the output holds words, or at most 20 whole numbers."
    )
    classes: dict[Name, list[Name]] | None = Field(
        None, min_length=2, description="Merges labels: each class, with the output values that belong to it."
    )
    label_separator: str | None = Field(
        None, min_length=1, description="What lies between the labels, where a cell lists several."
    )

    @model_validator(mode="after")
    def _fit_the_task(self) -> Self:
        for option, task in ("classes", "classification"), ("label_separator", "multi_label"):
            if self.uses(option) and self.task not in (None, task):
                raise ValueError(f"{option} does not go with task: {self.task}. Remove one of them")
            if self.uses(option) and isinstance(self.output_column, list):
                raise ValueError(f"{option} needs a single output_column. Remove one of them")
        if self.classes and self.label_separator:
            raise ValueError("classes does not go with label_separator. Remove one of them")
        return self


class Tabular(OutputColumns, TableSource):
    """Rows of numbers and categories. Of several files, each is a client."""

    type: Literal["tabular"] = "tabular"
    input_columns: list[Name] | None = Field(
        None, min_length=1, description="The columns to predict it from. Default: all others."
    )
    client_column: Name | None = Field(None, description="The column that names each row's client.")
    categorical_columns: list[Name] = Field(
        [], description="Inputs to treat as categories even though they hold numbers."
    )
    test_path: Location | None = Field(None, description="Test rows with the same columns.")


class Interactions(TableSource):
    """Ratings or clicks, a client per user."""

    type: Literal["interactions"] = "interactions"
    user_column: Name = Field("user", description="The column that names the user.")
    item_column: Name = Field("item", description="The column that names the item.")
    output_column: Name = Field("rating", description="The rating or label to predict.")
    categorical_columns: list[Name] = Field([], description="Further inputs, each a category.")
    time_column: Name | None = Field(None, description="Orders a user's rows. Default: the file's order.")
    task: Literal["classification", "regression"] | None = Field(
        None, description="Default: classification if the output holds words, or only two values."
    )
    hold_out_last: bool = Field(
        True, description="Test on the last row of each user with two or more. If false, test_split applies."
    )
    table_rows: int | None = Field(
        None, ge=1, le=2**40, description="Hash the ids into this many rows. Default: a row for each."
    )

    def unused(self) -> Iterator[Unused]:
        if not self.hold_out_last:
            yield Unused((".time_column",), "no last row is held out")


class Image(TableFormat, OutputColumns):
    """Images in a folder per class, or labelled by a table. They become RGB, and are resized."""

    type: Literal["image"] = "image"
    path: Location = Field(description="The folder that holds the images or their class folders, or an archive of it.")
    labels: list[Name] | None = Field(
        None, min_length=2, description="The class folders to read, in order. Default: all, sorted."
    )
    height: int = Field(32, ge=1, le=4096, description="In pixels, after resizing.")
    width: int = Field(32, ge=1, le=4096, description="In pixels, after resizing.")
    test_path: Location | None = Field(None, description="Test images, laid out in the same way.")
    table_path: Location | None = Field(None, description="A table, such as a CSV file, that labels the images.")
    test_table_path: Location | None = Field(None, description="A table that labels the test images.")
    file_column: Name = Field("file", description="The table's column that names the image, with or without suffix.")
    output_column: OutputColumn = "label"
    client_column: Name | None = Field(None, description="The table's column that names each image's client.")

    @model_validator(mode="after")
    def _table_or_folders(self) -> Self:
        of_table = [
            "test_table_path",
            "file_column",
            "client_column",
            *TableFormat.model_fields,
            *OutputColumns.model_fields,
        ]
        name = next(filter(self.uses, of_table), None)
        if name and not self.table_path:
            raise ValueError(f"{name} needs table_path. Without a table, an image's label is its folder")
        if self.table_path and self.labels:
            raise ValueError("labels chooses folders, and does not go with table_path. Remove one of them")
        if self.table_path and self.test_path and not self.test_table_path:
            raise ValueError("the images in test_path need test_table_path for their labels")
        return self


class Text(Options):
    """Plain text, to predict each next token. Of several files, each is a client."""

    type: Literal["text"] = "text"
    path: Location = Field(description="A text file, or a folder or archive of them.")
    tokenizer: Annotated[str, BeforeValidator(_resolve_tokenizer)] = Field(
        "characters",
        description="characters, a model's name on Hugging Face, or a folder with tokenizer.json.",
    )
    context_length: int = Field(64, ge=1, description="Tokens in one example.")
    test_path: Location | None = Field(None, description="Text to test on.")


class TextTable(TableFormat):
    """The options of a source that reads texts from a table, or from a data set on the hub."""

    path: Location | None = Field(
        None, description="A CSV, TSV, Parquet, JSON or Excel file, or a folder or archive of them."
    )
    name: str | None = Field(None, min_length=1, description="Instead, a data set on Hugging Face's hub.")
    config: Name | None = Field(None, description="Which of that data set's configurations, if it has several.")
    revision: Name | None = Field(None, description="A commit, tag or branch of that data set. Default: the latest.")
    train_on: Name = Field("train", description="Its split to train on.")
    test_on: Name | None = Field(None, description="Its split to test on. Default: test, or else validation, if any.")
    test_path: Location | None = Field(None, description="Test rows with the same columns.")
    client_column: Name | None = Field(None, description="The column that names each row's client.")
    context_length: int | None = Field(
        None, ge=2, description="Longer rows are cut to this many tokens. Default: the model's limit, at most 512."
    )
    tokenizer: NameOrFolder | None = Field(
        None, description="For a python model: a name on Hugging Face, or a folder. A huggingface model has its own."
    )

    @model_validator(mode="after")
    def _files_or_hub(self) -> Self:
        if bool(self.name) == bool(self.path):
            raise ValueError("give either path, for files, or name, for a data set on the hub")
        others = ("test_path", "sheet", "column_names") if self.name else ("config", "revision", "train_on", "test_on")
        option = next(filter(self.uses, others), None)
        if option:
            raise ValueError(f"{option} does not go with {'name' if self.name else 'path'}. Remove it")
        return self

    @property
    def on_hub(self) -> "HuggingFace":
        """The data set that `name` names, as the source that downloads it."""
        return HuggingFace(**self.model_dump(include={"name", "config", "revision", "train_on", "test_on"}))


class LabelledText(OutputColumns, TextTable):
    """Texts to classify, a row each. Of several files, each is a client. It needs `pip install 'fedloom[hf]'`."""

    type: Literal["labelled_text"] = "labelled_text"
    text_column: Name | None = Field(
        None, description="The column that holds the text. Default: text, if no other does."
    )
    output_column: OutputColumn = "label"


class Instructions(TextTable):
    """Prompts and responses, a row each. Only the response is learnt. It needs `pip install 'fedloom[hf]'`."""

    type: Literal["instructions"] = "instructions"
    prompt: str | None = Field(
        None,
        description="The prompt's template, with columns in braces. Default: {instruction}, if there is no other text.",
    )
    output_column: Name = Field(
        "response", description="The column that holds the response. Alpaca's output is found too."
    )
    chat_template: bool | None = Field(
        None, description="Put the prompt and the response in the model's chat template. Default: if it has one."
    )
    partition_column: Name | None = Field(
        None, description="A column, such as a category, that partitions like dirichlet take as the label."
    )

    @field_validator("prompt")
    @classmethod
    def _names_columns(cls, prompt: str | None) -> str | None:
        if prompt is None:
            return None
        fields = [part[1:] for part in Formatter().parse(prompt) if part[1] is not None]
        if not fields or any(not name or style or conversion for name, style, conversion in fields):
            raise ValueError('name columns in braces, as in "Q: {question}", and write any other brace twice')
        return prompt

    @property
    def template(self) -> str:
        return self.prompt or "{instruction}"

    @property
    def prompt_columns(self) -> list[str]:
        return list(dict.fromkeys(name for _, name, _, _ in Formatter().parse(self.template) if name))

    def fill_prompt(self, row: Mapping[str, Any]) -> str:
        for name in self.prompt_columns:
            if name not in row:
                raise InputError(f"The prompt needs '{name}', but was given only {', '.join(row)}.")
        # Not `format`, to which a dot or a number in a column's name means something else.
        return "".join(text + (str(row[name]) if name else "") for text, name, _, _ in Formatter().parse(self.template))


class ArraySource(Options):
    """The options of a source that reads named arrays."""

    path: Location = Field(description="A file, or a folder or archive of them.")
    test_path: Location | None = Field(None, description="Test rows, laid out in the same way.")
    input_key: Name | None = Field(
        None, description="The inputs' name, without train or test. Default: x, images, pixels or the like."
    )
    output_key: Name | None = Field(None, description="The targets' name. Default: y, labels or the like.")
    client_key: Name | None = Field(None, description="The array that names each row's client.")
    labels: list[Name] | None = Field(None, min_length=1, description="The name of each class.")
    task: TaskOfArrays = None
    vocabulary: Vocabulary = None
    scale_pixels: ScalePixels = None


class Npz(ArraySource):
    """Named arrays, as numpy.savez writes them and MedMNIST has them. Of several files, each is a client."""

    type: Literal["npz"] = "npz"


class Hdf5(ArraySource):
    """Named arrays in HDF5. Of several groups or files, each is a client, as in TensorFlow Federated."""

    type: Literal["hdf5"] = "hdf5"


class HuggingFace(Options):
    """A data set on Hugging Face's hub, or one that `datasets` saved. It needs `pip install 'fedloom[hf]'`."""

    type: Literal["huggingface"] = "huggingface"
    name: str | None = Field(None, min_length=1, description="Its name on the hub, such as flwrlabs/femnist.")
    path: Location | None = Field(None, description="Instead, a folder from save_to_disk, or the hub's Parquet files.")
    config: Name | None = Field(None, description="Which of its configurations, if it has several.")
    revision: Name | None = Field(None, description="A commit, tag or branch on the hub. Default: the latest.")
    train_on: Name = Field("train", description="The split to train on.")
    test_on: Name | None = Field(None, description="The split to test on. Default: test, or else validation, if any.")
    input_columns: list[Name] | None = Field(
        None, min_length=1, description="One image, array or text, or several numbers and categories."
    )
    output_column: Name | None = Field(None, description="Default: label, or the only column of classes.")
    client_column: Name | None = Field(None, description="The column that names each row's client.")
    categorical_columns: list[Name] = Field([], description="Inputs that hold numbers, but are categories.")
    task: TaskOfArrays = None
    height: int | None = Field(None, ge=1, le=4096, description="Of images, after resizing. Default: their own.")
    width: int | None = Field(None, ge=1, le=4096, description="Of images, after resizing. Default: their own.")
    scale_pixels: ScalePixels = None
    vocabulary: Vocabulary = None
    tokenizer: Annotated[str, BeforeValidator(_resolve_tokenizer)] = Field(
        "characters", description="For text: characters, a model's name on Hugging Face, or a folder."
    )
    context_length: int = Field(80, ge=1, description="For text: the tokens in one example.")

    @model_validator(mode="after")
    def _hub_or_folder(self) -> Self:
        if bool(self.name) == bool(self.path):
            raise ValueError("give either name, for the hub, or path, for a folder")
        if self.name and (self.name.startswith(("/", ".", "~")) or self.name.count("/") > 1):
            raise ValueError(f"{self.name} is no name on the hub. Give a folder as path")
        if self.revision and self.path:
            raise ValueError("revision is for the hub, and does not go with path. Remove it")
        if bool(self.height) != bool(self.width):
            raise ValueError("give both height and width, or neither")
        return self


class PythonSource(Python):
    """Your own arrays or torch Datasets, from `factory(**args)`, which returns a `fedloom.Data`."""

    type: Literal["python"] = "python"


Source = Annotated[
    Mnist
    | FashionMnist
    | Cifar10
    | Shakespeare
    | Cifar100
    | LeafSynthetic
    | Leaf
    | PythonSource
    | FedproxSynthetic
    | Text
    | Image
    | Npz
    | Hdf5
    | LabelledText
    | Instructions
    | Tabular
    | Interactions
    | HuggingFace,
    Choice("leaf_synthetic"),
]


class Normalize(Options):
    """The model is given (x − mean) / std, where pixels count from 0 to 1."""

    mean: list[float] | None = Field(
        None, min_length=1, description="For each channel, or one for all. Default: that of the training rows."
    )
    std: list[PositiveFloat] | None = Field(None, min_length=1, description="The standard deviation, likewise.")
    by: Literal["channel", "feature"] = Field(
        "channel", description="With feature, each entry of an input, such as each pixel, is a channel of its own."
    )

    @field_validator("mean", "std", mode="before")
    @classmethod
    def _one_number_is_a_list(cls, given: Any) -> Any:
        return [given] if isinstance(given, int | float) else given


class ServerData(Options):
    """The server's own rows, for a strategy that trains there. No client has them."""

    examples: int | None = Field(
        None,
        ge=1,
        description="How many. Without a source, they are drawn from the training rows.",
    )
    labelled: bool = Field(True, description="false hides their labels.")
    source: Source | None = Field(None, title="Source", description="A source of their own, by its training rows.")


class DataOptions(Options):
    """The data set, and how it is partitioned among the clients."""

    source: Source = Field(LeafSynthetic(), description="Where the examples come from.")
    partition: Partition | None = Field(None, description="By default natural if the source has users, else iid.")
    test_split: float = Field(0.2, ge=0, lt=1, description="Held out per client, if the source has no test set.")
    validation_split: float = Field(0.0, ge=0, lt=1, description="Held out per client, of what is left.")
    test_set: Literal["shared", "matched", "resplit"] = Field(
        "shared",
        description="What becomes of a source's own test rows. matched gives each client some, of the classes that "
        "it trains on. resplit joins them to the training rows, and test_split applies.",
    )
    server: ServerData | None = Field(None, title="Server", description="The server's own rows.")
    unseen_clients: float = Field(
        0.0, ge=0, lt=1, description="The share of clients, rounded up, that never train and are only scored."
    )
    subset: float = Field(
        1.0,
        gt=0,
        le=1,
        description="For a quick try, use only this share of each client's rows, the server's and the test set.",
    )
    normalize: Normalize | None = Field(
        None, description="true scales each channel to mean 0 and deviation 1. Or give the mean and std to use."
    )
    standardize_targets: bool | None = Field(
        None,
        description="Train a regression on targets of mean 0 and deviation 1. Metrics stay in their own units. "
        "Default: if they are very large or very small, the model is linear, mlp or for images, "
        "and no loss or client of yours sees them.",
    )
    seed: int | None = Field(None, ge=0, description="Fixes the splits and the partition. Default: the run's.")

    @field_validator("normalize", mode="before")
    @classmethod
    def _true_is_the_defaults(cls, given: Any) -> Any:
        if given is True:
            return {}
        return None if given is False else given

    def unused(self) -> Iterator[Unused]:
        has_test_set = _has_test_set(self.source)
        if has_test_set and self.test_split and self.test_set != "resplit":
            yield Unused((".test_split",), "the source has a test set of its own")
        if has_test_set is False:
            yield Unused((".test_set",), "the source has no test set of its own")


def _has_test_set(source: Source) -> bool | None:
    """Whether a source has test rows of its own. None where only its data can tell."""
    if isinstance(source, Mnist | FashionMnist | Cifar10 | Cifar100):
        return True
    if isinstance(source, LeafSynthetic | FedproxSynthetic):
        return False
    if isinstance(source, Interactions):
        return source.hold_out_last
    if getattr(source, "test_path", None) or getattr(source, "test_table_path", None):
        return True
    return False if isinstance(source, Tabular | Text | Image) else None
