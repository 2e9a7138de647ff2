"""The settings for extracting frames from recorded play, and for loading them."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator

from randori.base.errors import unknown
from randori.base.setting_types import (
    ANY_CASE,
    OR_NONE,
    Code,
    CountOrNone,
    Number,
    Share,
    TextOrNone,
    Whole,
    split,
)
from randori.base.settings import Checked

SPLIT_COLUMNS = "split", "validation", "train"
_COLUMNS = (
    "moves",
    "result",
    "winner",
    "rating",
    "weight",
    "version",
    "seed",
    "check",
    *SPLIT_COLUMNS,
)
_STEP_COLUMNS = (  # The first four may be followed by a key or a number.
    *("observation", "action", "next_observation", "mask"),
    *("reward", "terminated", "truncated", "episode"),
)


def _with_text_keys(table: Any) -> Any:
    return {str(key): each for key, each in table.items()} if isinstance(table, Mapping) else table


def _joined(headings: Any) -> Any:
    return ",".join(map(str, headings)) if isinstance(headings, list | tuple) else headings


_Word = Annotated[str, BeforeValidator(str), Field(max_length=200)]
_Words = Annotated[tuple[_Word, ...], Field(max_length=1000), BeforeValidator(split)]


class DataSettings(Checked):
    """The settings for reading `--data` that any algorithm which takes it has."""

    columns: dict[str, Annotated[TextOrNone, BeforeValidator(_joined)]] = Field(
        {},
        description="Your file's heading for each column, as in columns.reward=HEADING or "
        "columns.observation=HEADING,HEADING; none ignores that column.",
    )
    max_bad_share: Share = Field(
        0.1, description="Stop with an error if more than this fraction of the records are invalid."
    )


class ExtractionSettings(DataSettings):
    """The settings of extraction, which are fixed once the frames have been extracted."""

    model_config = ConfigDict(validate_default=True)

    keep_seats: Annotated[Literal["all", "winner"], ANY_CASE] = Field(
        "all",
        description="Whose frames to keep from each game: all players', or only the winner's.",
    )
    rating_weights: tuple[tuple[Number, Annotated[Number, Field(ge=0, le=1e9)]], ...] = Field(
        (),
        max_length=100,
        description="Sample weight by player rating: [rating, weight] pairs, interpolated "
        "linearly.",
    )
    default_rating: Number = Field(
        1500, description="Rating assumed for a player whose record has none."
    )
    frame_skip: Whole = Field(1, ge=1, le=10**6, description="Keep one frame in every N decisions.")
    moves_from: Whole = Field(
        0, ge=0, le=1, description="Whether the records number actions from 0 or from 1."
    )
    winners: Annotated[_Words | None, OR_NONE] = Field(
        None,
        description="The players' names in the `winner` column, in order of play; none for seat "
        "numbers.",
    )
    draw: Annotated[_Word | None, OR_NONE] = Field(
        None,
        description="The value of the `winner` or `result` column for a draw, such as 0 or 0.5.",
    )
    converters: Annotated[dict[str, Code], BeforeValidator(_with_text_keys)] = Field(
        {},
        description="Your functions that convert a record's moves to actions, by the record's "
        "`version`; * for any version.",
    )
    transform: Code = Field(None, description="Your function that changes or drops each frame.")
    validation_share: Annotated[Share, Field(lt=1)] = Field(
        0.1,
        description="Fraction of episodes held out for validation, unless the records give a "
        "split.",
    )

    @model_validator(mode="after")
    def _is_usable(self) -> Self:
        ratings = [rating for rating, _ in self.rating_weights]
        if ratings != sorted(set(ratings)):
            raise ValueError("The ratings in `rating_weights` must rise, as in [[0, 0], [9, 1]].")
        words = [word.strip().casefold() for word in (*(self.winners or ()), self.draw or "")]
        if len(set(words)) < len(words):
            raise ValueError("Each of `winners`, and `draw`, must be a different word or number.")
        for name in self.columns:
            stem, _, seat = name.rpartition("_")
            if name in _STEP_COLUMNS or name.startswith(tuple(f"{n}_" for n in _STEP_COLUMNS[:4])):
                continue
            if name not in _COLUMNS and not (stem in ("rating", "weight") and seat.isdecimal()):
                raise unknown(
                    "name in `columns`:", name, [*_COLUMNS, *_STEP_COLUMNS, "rating_0", "weight_0"]
                )
        return self


class LoaderSettings(BaseModel):
    """The settings of the data loader, which may change during a run."""

    symmetry_rate: Share = Field(
        0.0,
        description="Data augmentation: probability that an episode is mirrored or rotated, "
        "resampled in each epoch.",
    )
    td_steps: Whole = Field(10, ge=1, le=10**9, description="The n of the n-step value target.")
    shuffle_frames: CountOrNone = Field(
        None, description="Frames in the shuffle buffer; none for 200,000, within 512 MiB."
    )
    validation_steps: CountOrNone = Field(
        None, description="Frames between validations; none for whole epochs, of 25,000 or more."
    )
