"""Adds to the OpenAPI document what FastAPI cannot infer from the routes."""

from collections.abc import Mapping
from typing import Any

from fastapi import FastAPI
from fastapi.openapi.docs import get_swagger_ui_html
from fastapi.responses import HTMLResponse

from recommender.config.section import Section
from recommender.features.registry import FEATURE_TYPES, feature_type_names
from recommender.models.registry import MODEL_TYPES, model_type_names
from service.api.config import has_keys

Json = dict[str, Any]


def install(app: FastAPI) -> None:
    generate = app.openapi

    def openapi() -> Json:
        document = generate()
        _add_keys(document)
        schemas = document["components"]["schemas"]
        if "JobSpec" in schemas:  # a replica takes no jobs
            feature_options = {name: encoder.Options for name, encoder in FEATURE_TYPES.items()}
            model_options = {name: family.Options for name, family in MODEL_TYPES.items()}
            _add_types(schemas["FeatureOptions"], feature_options, feature_type_names())
            _add_types(schemas["Model"], model_options, model_type_names())
        return document

    app.openapi = openapi  # type: ignore[method-assign]

    @app.get("/docs.json", include_in_schema=False)
    def document_for_docs() -> Json:
        """Return the document with a relative server URL, which not all OpenAPI tools support."""
        return openapi() | {"servers": [{"url": "."}]}

    @app.get("/docs", include_in_schema=False)
    def docs() -> HTMLResponse:
        """Serve Swagger UI with relative URLs, so it works behind a proxy that adds a prefix."""
        return get_swagger_ui_html(
            title=app.title,
            openapi_url="docs.json",
            swagger_js_url="static-offline-docs/swagger-ui-bundle.js",
            swagger_css_url="static-offline-docs/swagger-ui.css",
            swagger_favicon_url="static-offline-docs/favicon.png",
            swagger_ui_parameters={"validatorUrl": None},
        )


def _add_keys(document: Json) -> None:
    document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
    for path, operations in document["paths"].items():
        for operation in operations.values():
            if has_keys() and path.startswith(("/v1", "/metrics")):
                operation["security"] = [{"key": []}]
            for parameter in operation.get("parameters", []):
                if parameter["name"] == "version":  # its default, 0, is not a valid version
                    parameter["schema"].pop("default", None)


def _add_types(
    section: Json, options_by_type: Mapping[str, type[Section]], names: list[str]
) -> None:
    """Add to a `TypedSection`'s schema its `type` values and the built-in types' options.

    Plug-ins are not imported here, so their options are unknown. If one is installed, the schema
    allows any other key.
    """
    properties = section["properties"]
    properties["type"]["anyOf"] = [
        {"type": "string", "enum": names},
        {"type": "null"},
    ]
    for options in options_by_type.values():
        for key, value in options.model_json_schema()["properties"].items():
            properties.setdefault(key, value)
    section["additionalProperties"] = len(names) > len(options_by_type)
