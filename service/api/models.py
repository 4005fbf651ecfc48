"""The routes that show and change models."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Path

from recommender.errors import ConflictError
from recommender.store.manifest import DamagedError, Manifest
from recommender.store.result import Result
from service.api import bodies
from service.api.grants import Granted
from service.api.problems import documented
from service.api.routes import JsonRoute
from service.live.scenario_columns import require_scenario_columns
from service.registry.host import ModelHost
from service.registry.versions import ModelInfo

Number = Annotated[int, Path(ge=1, lt=2**31)]


def routes(host: ModelHost, writable: bool) -> APIRouter:
    router = APIRouter(
        prefix="/v1",
        route_class=JsonRoute,
        tags=["models"],
        responses=documented(409, 507),
        dependencies=[Depends(host.registry.catch_up)],
    )
    registry = host.registry

    @router.get("/models")
    def list_models(grant: Granted) -> bodies.Models:
        """List every model, with the full result of each version."""
        return bodies.Models(
            models=[each for each in registry.models() if grant.has_model(each.name)]
        )

    @router.get("/model-summaries")
    def list_model_summaries(grant: Granted) -> bodies.ModelSummaries:
        """List every model with only its version numbers. This is cheap enough to poll."""
        own = [each for each in registry.summaries() if grant.has_model(each.name)]
        return bodies.ModelSummaries(models=own)

    @router.get("/models/{name}")
    def show_model(name: str) -> ModelInfo:
        return registry.model(name)

    @router.get("/models/{name}/versions/{n}")
    def show_version(name: str, n: Number) -> Result:
        return registry.version(name, n)

    @router.get("/models/{name}/versions/{n}/job-file")
    def show_version_job_file(name: str, n: Number) -> dict[str, Any]:
        """Return the job file that trained a version."""
        return Manifest.read(registry.folder(name, n)).job

    @router.get("/models/{name}/drift")
    async def show_drift(name: str, version: bodies.VersionQuery = None) -> bodies.DriftReport:
        """Compare the rows that this process has recently scored with the training rows."""
        model = await host.get(name, version)
        monitor = model.predictor.monitor
        if monitor is None:
            raise ConflictError(
                f"Version {model.version} of {name} does not track drift. Only a model with a "
                "label does, and one from an earlier release must be trained again."
            )
        drift = monitor.drift()
        return bodies.DriftReport(version=model.version, drifted=drift.drifted, **vars(drift))

    if not writable:
        return router

    def switch(name: str, version: int, is_rollback: bool, revision: str | None) -> ModelInfo:
        """Make a version live. Load it first, so one that cannot be served never goes live."""
        try:
            loaded = host.load(name, version).result()
            require_scenario_columns(registry, name, version, loaded.stored.data)
            if is_rollback:
                registry.rollback(name, revision)
            else:
                registry.promote(name, version, revision=revision)
        except DamagedError as error:
            raise ConflictError(str(error)) from None
        host.refresh()
        return registry.model(name)

    @router.put("/models/{name}/live")
    def promote(name: str, body: bodies.Live, revision: bodies.Revision = None) -> ModelInfo:
        """Make a version live, and end any traffic split.

        The version is checked, loaded and warmed up first.
        """
        return switch(name, body.version, is_rollback=False, revision=revision)

    @router.post("/models/{name}/rollback")
    def rollback(name: str, revision: bodies.Revision = None) -> ModelInfo:
        """Go back to the previous live version, and end any traffic split."""
        registry.check_revision(name, revision)
        return switch(name, registry.previous(name)[-1], is_rollback=True, revision=revision)

    return router
