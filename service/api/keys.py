"""The routes for keys and tokens. Their field names are public: never rename or remove one."""

import re
from typing import Annotated

from fastapi import APIRouter
from pydantic import AfterValidator, BaseModel, Field, StrictInt, StrictStr

from recommender.config.section import NAME_PATTERN, Many
from recommender.errors import InputError
from service.api.bodies import Body
from service.api.grants import Granted, Person, Scope
from service.api.live_bodies import Name
from service.api.problems import documented
from service.api.routes import JsonRoute
from service.api.tokens import new_token
from service.live.intake import optional_id
from service.live.site import SiteSettings, StoredKey

MAX_TOKEN_SECONDS = 86400
_ORIGIN = re.compile(r"https?://([a-z0-9_.-]+|\[[0-9a-f:]+\])(:[0-9]{1,5})?")


def _origin(text: str) -> str:
    """Return the origin as a browser sends it: lower case, with no default port or final slash."""
    origin = re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", text.lower().removesuffix("/"))
    if not _ORIGIN.fullmatch(origin):
        raise ValueError('should be a scheme and a host, such as "https://shop.example"')
    return origin


Short = Annotated[StrictStr, Field(min_length=1, max_length=200, pattern=r"^[^\x00]*$")]
ModelName = Annotated[StrictStr, Field(pattern=NAME_PATTERN)]


class NewKey(Body):
    """The name and permissions of a new key."""

    name: Short
    scopes: Annotated[Many[Scope], Field(min_length=1, max_length=6)]
    models: Annotated[Many[ModelName], Field(min_length=1, max_length=100)] | None = None
    """The models that the key may use. Defaults to all models."""
    fields: Annotated[Many[Short], Field(max_length=100)] | None = None
    """The item fields that the key and its tokens may read.

    By default the key reads all fields, and its tokens read none.
    """
    origins: (
        Annotated[Many[Annotated[Short, AfterValidator(_origin)]], Field(max_length=100)] | None
    ) = None
    """The origins, such as https://shop.example, whose pages may use the key's tokens."""


class CreatedKey(StoredKey):
    """A new key with its secret in `key`. The secret cannot be retrieved again."""

    key: str


class Keys(BaseModel):
    """The stored keys, oldest first. Keys set in environment variables are not listed."""

    keys: list[StoredKey]


class NewToken(Body):
    """The model and person that a token is for. Give `user`, `visitor` or both."""

    model: ModelName
    user: Name | None = None
    visitor: Name | None = None
    seconds: Annotated[StrictInt, Field(ge=1, le=MAX_TOKEN_SECONDS)] = 900


class Token(BaseModel):
    """A token for one person's browser."""

    token: str


def routes(site: SiteSettings) -> APIRouter:
    router = APIRouter(
        prefix="/v1", route_class=JsonRoute, tags=["keys"], responses=documented(409)
    )

    @router.post("/keys", status_code=201)
    def create_key(body: NewKey) -> CreatedKey:
        """Create a key. Only its hash is stored, so save the `key` from this reply."""
        if body.fields is not None and {"predict", "jobs", "admin"} & set(body.scopes):
            raise InputError(
                "cannot be used with `predict`, `jobs` or `admin`, which can reveal any column.",
                "fields",
            )
        stored, key = site.add_key(body.model_dump())
        return CreatedKey(**stored.model_dump(), key=key)

    @router.get("/keys")
    def list_keys() -> Keys:
        site.follow()
        return Keys(keys=sorted(site.keys.values(), key=lambda key: key.created))

    @router.delete("/keys/{id}", status_code=204)
    def revoke_key(id: str) -> None:
        """Revoke a key. It and its tokens stop working in every process within a second."""
        site.remove_key(id)

    @router.post("/tokens")
    def create_token(body: NewToken, grant: Granted) -> Token:
        """Create a token for one person's browser.

        The token may request that person's lists if this key has the `lists` scope, and send their
        events if this key has the `events` scope.
        """
        grant.require_model(body.model, "model")
        person = Person(optional_id(body.user, "user"), optional_id(body.visitor, "visitor"))
        if not (person.user or person.visitor):
            raise InputError("is required, unless `visitor` is given.", "user")
        return Token(
            token=new_token(site.make_token_secret(), grant, body.model, person, body.seconds)
        )

    return router
