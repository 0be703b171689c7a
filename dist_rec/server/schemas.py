"""The bodies of requests and answers. No field names a file, and every one has a limit."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    StrictBool,
    StrictInt,
    model_validator,
)
from pydantic_core import PydanticCustomError

from dist_rec.config import MOST_PERSONALISATION

MOST_K, MOST_IDS, MOST_ROWS, MOST_SUBJECTS, MOST_CHARACTERS = 1000, 20_000, 1000, 32, 20_000
_MOST_COLUMNS = 32
_MOST_ENTRIES = 32  # of a profile's list
_MOST_FIELDS = 32
_LONGEST_NAME = 1000


def _entries(most: int, least: int | None = None) -> Any:
    """Limit a list. Pydantic would otherwise report every bad entry, once for each type it may have."""
    return Field(min_length=least, max_length=most, fail_fast=True)


def _few_keys(most: int, given: Any) -> Any:
    """Pydantic reads a whole object before checking its size, and copies a key into each error below it."""
    if isinstance(given, dict) and (len(given) > most or max(map(len, given), default=0) > _LONGEST_NAME):
        limits = f"at most {most:,} keys, of at most {_LONGEST_NAME:,} characters"
        raise PydanticCustomError("too_long", "Object should have {limits}", {"limits": limits})
    return given


def _keys(most: int) -> BeforeValidator:
    return BeforeValidator(lambda given: _few_keys(most, given))


Name = Annotated[str, Field(max_length=_LONGEST_NAME)]
Id = Name | Annotated[StrictInt, Field(gt=-(2**63), lt=2**63)]
Ids = Annotated[list[Id], _entries(MOST_IDS)]
FewIds = Annotated[list[Id], _entries(MOST_ROWS)]
Subjects = Id | Annotated[list[Id], _entries(MOST_SUBJECTS, least=1)]
Text = Annotated[str, Field(max_length=MOST_CHARACTERS)]
Number = Annotated[float, Field(strict=True, ge=-1e20, le=1e20)]
Value = StrictBool | Id | Number
Values = Value | Annotated[list[Value | None], _entries(MOST_IDS)]
Tests = Annotated[dict[Literal["min", "max", "not"], Values], _keys(3)]
Where = Annotated[dict[Name, Values | Tests], Field(max_length=_MOST_COLUMNS), _keys(_MOST_COLUMNS)]
Profile = Annotated[
    dict[Name, Value | Annotated[list[Value], _entries(_MOST_ENTRIES)] | None],
    Field(max_length=_MOST_COLUMNS),
    _keys(_MOST_COLUMNS),
]
Quota = Annotated[StrictInt, Field(ge=1)]
Quotas = Annotated[dict[Name, Quota], Field(max_length=_MOST_COLUMNS), _keys(_MOST_COLUMNS)]
Show = Name | Annotated[list[Name], _entries(_MOST_COLUMNS)]
Support = FewIds | Annotated[dict[Name, Number], Field(max_length=MOST_ROWS), _keys(MOST_ROWS)]
Length = Annotated[StrictInt, Field(ge=1, le=MOST_K)]
Personalisation = Annotated[float, Field(ge=0, le=MOST_PERSONALISATION)]


def _also(*names: str) -> Any:
    return Field(None, validation_alias=AliasChoices(*names))


class Body(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _has_few_fields(cls, given: Any) -> Any:
        return _few_keys(_MOST_FIELDS, given)

    def given(self, *left_out: str) -> dict[str, Any]:
        """The fields that the request set, as arguments of a Python call."""
        return self.model_dump(exclude_unset=True, exclude_none=True, exclude=set(left_out))

    def one_of(self, *names: str) -> str:
        given = [name for name in names if getattr(self, name) is not None]
        if len(given) != 1:
            raise ValueError(f"give one of {', '.join(names)}")
        return given[0]


class Event(Body):
    """A row of a history."""

    item_id: Id
    rating: StrictBool | Number | None = None
    timestamp: Number | Name | None = None
    text: Text | None = None
    event: Name | None = None
    weight: Number | None = None
    basket_id: Id | None = None
    session_id: Id | None = None
    quantity: Number | None = None


History = FewIds | Annotated[list[Event], _entries(MOST_ROWS)]


class RuledBody(Body):
    allow: Ids | None = None
    deny: Ids | None = None
    where: Where | None = None
    max_per: Quotas | None = None
    show: Show | None = None


class ListBody(RuledBody):
    k: Length = 10


class PersonalBody(RuledBody):
    """It names a known user, gives a history, or does both for a user with their current visit."""

    user_id: Id | None = None
    history: History | None = None
    profile: Profile | None = None
    new_share: Annotated[float, Field(ge=0, le=1)] | None = None
    seen: Literal["auto", "hide", "keep", "only"] | None = None
    popularity: Annotated[float, Field(ge=-1000, le=1000)] | None = None

    @model_validator(mode="after")
    def _names_someone(self) -> Self:
        if self.user_id is None and self.history is None and self.profile is None:
            raise ValueError("give user_id, or history, or both; or profile")
        return self


class Recommend(PersonalBody, ListBody):
    """A known user, a history, or a user with their current visit. For articles, a history gives a feed."""

    unknown: Literal["popular", "skip", "fail"] | None = None


class Rank(PersonalBody):
    """Every one of the given items, best first for a user or a history."""

    items: Ids
    k: Length | None = None
    unknown: Literal["popular", "fail"] | None = None


class Complete(ListBody):
    """What else goes in the basket of a known user, or of anyone."""

    cart: FewIds
    user_id: Id | None = _also("user_id", "user")
    unknown: Literal["skip", "fail"] | None = None
    new_share: Annotated[float, Field(ge=0, le=1)] | None = None
    seen: Literal["auto", "hide", "keep", "only"] | None = None


class Similar(ListBody):
    """The nearest neighbours of items, users or articles."""

    items: Subjects | None = _also("items", "item_id")
    users: Subjects | None = _also("users", "user_id")
    articles: Subjects | None = _also("articles", "article_id")
    unknown: Literal["skip", "fail"] | None = None
    new_share: Annotated[float, Field(ge=0, le=1)] | None = None

    @model_validator(mode="after")
    def _names_one_kind(self) -> "Similar":
        self.one_of("items", "users", "articles")
        return self


class Related(ListBody):
    """Articles for other articles, or for a text."""

    articles: Subjects | None = _also("articles", "article_id", "query_id")
    text: Text | None = None
    support: Support | None = None
    candidates: FewIds | None = None
    unknown: Literal["skip", "fail"] | None = None
    older_by: Name | None = None
    personalisation: Personalisation | None = None

    @model_validator(mode="after")
    def _has_one_query(self) -> "Related":
        self.one_of("articles", "text")
        return self


class Explain(Body):
    """An item for a user or a history, or an article for a query or a text."""

    user: Id | History | None = _also("user", "user_id", "history")
    item: Id | None = _also("item", "item_id")
    query: Id | None = _also("query", "query_id")
    text: Text | None = None
    article: Id | None = _also("article", "article_id")
    support: Support | None = None
    searched: StrictBool | None = None
    personalisation: Personalisation | None = None
    show: Show | None = None

    @model_validator(mode="after")
    def _names_a_pair(self) -> "Explain":
        if (self.one_of("user", "query", "text") == "user") != (self.one_of("item", "article") == "item"):
            raise ValueError("give user and item, or query or text and article")
        return self


class Lists(BaseModel):
    version: str
    items: list[dict[str, Any]] = Field(
        description="the rows of an export: ids, rank, score, and the `show` columns"
    )
    unknown: list[str] = Field(description="the ids asked about that the model does not know")
    warnings: list[str] = Field([], description="what had no effect, or was guessed; absent if nothing")


class Explanation(BaseModel):
    """It has the fields of the Python result."""

    model_config = ConfigDict(extra="allow")
    version: str
    score: float


class Health(BaseModel):
    version: str
    refused: str | None = Field(description="a newer version that could not be loaded")


class Description(BaseModel):
    version: str
    name: str
    kind: Literal["items", "articles"]
    columns: dict[str, str] = Field(description="the catalogue's, with their kinds")
    examples: dict[str, list[str]]


class Problem(BaseModel):
    detail: str
