"""The client against the server's OpenAPI document: no route, argument or key may be missing."""

import inspect
import typing
from types import SimpleNamespace

import pytest
from starlette.routing import compile_path

from service.api.app import create
from service.api.config import ServerConfig
from shardrec_client import AsyncClient, Client, inputs, replies
from shardrec_client.calls import route
from shardrec_client.routes import Routes

STAND_INS = {"source": b"", "events": [], "items": [], "users": [], "ids": []}
# The client sends one of these or the other.
ALTERNATIVES = {"convert_job": {"job"}}

PARTS_OF_BODIES = {"Viewer", "Selection", "PersonalSelection", "ExportSettings"}


@pytest.fixture(scope="module")
def document(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    return create(ServerConfig(home=folder, data_root=folder)).openapi()


def described_call(name):
    """With every argument that the method takes."""
    method = getattr(Routes, name)
    given = {}
    for parameter in list(inspect.signature(method).parameters.values())[1:]:
        if parameter.kind is parameter.VAR_KEYWORD:
            (keys,) = typing.get_args(parameter.annotation)
            given |= dict.fromkeys(keys.__annotations__, "x")
        else:
            given[parameter.name] = STAND_INS.get(parameter.name, "x")
    (reply,) = typing.get_args(method.__annotations__["return"])
    return SimpleNamespace(name=name, call=method(None, **given), reply=reply)


def operations(document):
    """Each with the methods that call it."""
    names = [name for name in dir(Routes) if type(inspect.getattr_static(Routes, name)) is route]
    methods = list(map(described_call, names))
    for path, by_verb in document["paths"].items():
        pattern, *_ = compile_path(path)
        for verb, operation in by_verb.items():
            calling = [each for each in methods if each.call.method == verb.upper()]
            calling = [each for each in calling if pattern.match(each.call.path)]
            yield f"{verb} {path}", operation, calling


def test_each_route_has_one_method(document):
    counts = {name: len(methods) for name, _, methods in operations(document)}
    assert counts and {name: count for name, count in counts.items() if count != 1} == {}


def test_each_method_can_send_all_that_its_route_takes(document):
    for name, operation, (method,) in operations(document):
        parameters = [each for each in operation.get("parameters", []) if each["in"] != "path"]
        sent = {*method.call.query, *map(str.lower, method.call.headers)}
        assert sent == {each["name"] for each in parameters}, name
        if isinstance(method.call.body, dict):
            schema = operation["requestBody"]["content"]["application/json"]["schema"]
            reference = schema.get("anyOf", [schema])[0]["$ref"]
            keys = document["components"]["schemas"][reference.rpartition("/")[2]]["properties"]
            assert {*method.call.body, *ALTERNATIVES.get(method.name, ())} == set(keys), name


def test_each_reply_has_its_type(document):
    for name, operation, (method,) in operations(document):
        (success,) = [reply for status, reply in operation["responses"].items() if status < "3"]
        schema = success.get("content", {}).get("application/json", {}).get("schema", {})
        if "$ref" in schema:
            assert method.reply.__name__ == schema["$ref"].rpartition("/")[2], name


def test_each_type_has_the_servers_keys(document):
    schemas = document["components"]["schemas"]
    kinds = [*vars(replies).values(), *vars(inputs).values()]
    kinds = [kind for kind in kinds if typing.is_typeddict(kind)]
    for kind in kinds:
        if kind.__name__[0] != "_" and kind.__name__ not in PARTS_OF_BODIES:
            named = [each for each in schemas.values() if each.get("title") == kind.__name__]
            assert set(kind.__annotations__) in [set(each["properties"]) for each in named], kind


def test_both_clients_have_the_same_methods():
    for name in dir(Client):
        if not name.startswith("_"):
            ours, theirs = (
                inspect.signature(getattr(kind, name)) for kind in (Client, AsyncClient)
            )
            assert ours.parameters == theirs.parameters, name
