"""The routes for a model's retraining schedule."""

from typing import Annotated

from fastapi import APIRouter
from pydantic import AfterValidator, Field, StrictStr

from recommender.config.events import known_timezone
from recommender.config.job import JobSpec
from service.api.bodies import Body
from service.api.grants import Granted
from service.api.own_data import require_own_data, sources_of
from service.api.problems import documented
from service.api.routes import JsonRoute
from service.jobs.schedules import Schedule, Scheduler
from service.registry.versions import Registry


class NewSchedule(Body):
    """A job, and when to run it."""

    cron: Annotated[StrictStr, Field(max_length=500)]
    """A cron expression with five fields: minute, hour, day, month and weekday."""
    timezone: Annotated[StrictStr, Field(max_length=100), AfterValidator(known_timezone)] = "UTC"
    job: JobSpec


def routes(scheduler: Scheduler, registry: Registry) -> APIRouter:
    router = APIRouter(
        prefix="/v1/models/{name}", route_class=JsonRoute, tags=["jobs"], responses=documented(507)
    )

    @router.get("/schedule")
    def show_schedule(name: str) -> Schedule:
        return scheduler.status(name)

    @router.put("/schedule")
    def set_schedule(name: str, body: NewSchedule, grant: Granted) -> Schedule:
        """Create or replace the model's schedule.

        The model need not have a version yet. Once it has a schedule, it accepts live data.
        """
        require_own_data(grant, registry, sources_of(body.job), "job.data")
        return scheduler.set(name, body.cron, body.timezone, body.job)

    @router.delete("/schedule", status_code=204)
    def remove_schedule(name: str) -> None:
        """Remove the model's schedule. Jobs that it has already queued are not cancelled."""
        scheduler.remove(name)

    return router
