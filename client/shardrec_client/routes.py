"""A method for each route of the REST API. Their names and arguments are public."""

import uuid
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Unpack

from shardrec_client import inputs, replies
from shardrec_client.calls import Call, path_of, route, without_none
from shardrec_client.encoding import as_plain
from shardrec_client.event_queue import has_id
from shardrec_client.inputs import Id, Row
from shardrec_client.uploads import Uploadable, prepare_upload


def _inference(model: str, verb: str, version: int | None, body: Mapping[str, Any]) -> Call[Any]:
    path = path_of("models", model, verb)
    return Call("POST", path, without_none(**body), {"version": version}, is_repeatable=True)


class InferenceRoutes:
    """Routes for lists and scores.

    Without `version`, the live version answers, or in a traffic split the user's version.
    """

    @route
    def recommend(
        self, model: str, *, version: int | None = None, **request: Unpack[inputs.Recommend]
    ) -> Call[replies.Recommended]:
        """Return the best items for a `user`, or for a visitor with only a `history`."""
        return _inference(model, "recommend", version, request)

    @route
    def similar(
        self, model: str, item: Id, *, version: int | None = None, **rest: Unpack[inputs.Selection]
    ) -> Call[replies.Recommended]:
        """Return the items that are most similar to `item`."""
        return _inference(model, "similar", version, {"item": item, **rest})

    @route
    def together(
        self,
        model: str,
        items: Sequence[Id],
        *,
        version: int | None = None,
        **rest: Unpack[inputs.Selection],
    ) -> Call[replies.Recommended]:
        """Return the items that go in a basket with `items`."""
        return _inference(model, "together", version, {"items": items, **rest})

    @route
    def popular(
        self,
        model: str,
        *,
        window: str | None = None,
        version: int | None = None,
        **rest: Unpack[inputs.Selection],
    ) -> Call[replies.Recommended]:
        """Return the most popular items, recently or in a `window` such as "7d"."""
        return _inference(model, "popular", version, {"window": window, **rest})

    @route
    def search(
        self,
        model: str,
        query: str,
        *,
        version: int | None = None,
        **rest: Unpack[inputs.PersonalSelection],
    ) -> Call[replies.Recommended]:
        """Return the items that match `query`, ranked for the user."""
        return _inference(model, "search", version, {"query": query, **rest})

    @route
    def page(
        self,
        model: str,
        widgets: Sequence[inputs.Widget],
        *,
        version: int | None = None,
        **viewer: Unpack[inputs.Viewer],
    ) -> Call[replies.Widgets]:
        """Return a list for each widget, with no item in more than one."""
        return _inference(model, "page", version, {"widgets": widgets, **viewer})

    @route
    def audience(
        self, model: str, items: Sequence[Id], *, k: int | None = None, version: int | None = None
    ) -> Call[replies.FoundAudience]:
        """Return the users who are most likely to want these items."""
        return replace(
            _inference(model, "audience", version, {"items": items, "k": k}), is_slow=True
        )

    @route
    def predict(
        self,
        model: str,
        rows: Sequence[Row],
        *,
        context: Row | None = None,
        version: int | None = None,
    ) -> Call[replies.Predicted]:
        """Score rows. `context` gives values for the columns that a row does not have."""
        return _inference(model, "predict", version, {"rows": rows, "context": context})

    @route
    def explain(
        self,
        model: str,
        rows: Sequence[Row],
        *,
        context: Row | None = None,
        version: int | None = None,
    ) -> Call[replies.Explained]:
        """Return each feature's contribution to each row's score."""
        return _inference(model, "explain", version, {"rows": rows, "context": context})

    @route
    def lookup(
        self,
        model: str,
        feature: str,
        bags: Sequence[Sequence[Id]],
        *,
        weights: Sequence[Sequence[float]] | None = None,
        pooling: Literal["sum", "mean"] | None = None,
        version: int | None = None,
    ) -> Call[replies.LookedUp]:
        """Pool a feature's embeddings into one vector per bag."""
        body = {"feature": feature, "bags": bags, "weights": weights, "pooling": pooling}
        return _inference(model, "lookup", version, body)


class LiveDataRoutes:
    """Events, items and users."""

    @route
    def add_events(
        self, model: str, events: Iterable[inputs.Event]
    ) -> Call[replies.EventsAccepted]:
        """Record up to 10,000 events, all or none. The call is retried only if each has an `id`."""
        listed = as_plain(events)
        have_ids = all(map(has_id, listed))
        path = path_of("models", model, "events")
        return Call("POST", path, {"events": listed}, is_repeatable=have_ids)

    @route
    def add_segment_calls(
        self, model: str, payload: Mapping[str, Any]
    ) -> Call[replies.SegmentAccepted]:
        """Record a Segment `track`, `identify` or `batch` payload."""
        return Call("POST", path_of("models", model, "segment"), payload)

    @route
    def sign_in(self, model: str, user: Id, visitor: Id) -> Call[None]:
        """Merge a visitor's anonymous events into the user that they have signed in as."""
        path = path_of("models", model, "users", user, "merge")
        return Call("POST", path, {"visitor": visitor}, is_repeatable=True)

    @route
    def change_items(
        self, model: str, items: Iterable[inputs.ItemChange]
    ) -> Call[replies.ChangesAccepted]:
        """Add items, change their fields, or hide them."""
        path = path_of("models", model, "items")
        return Call("PATCH", path, {"items": items}, is_repeatable=True)

    @route
    def change_users(
        self, model: str, users: Iterable[inputs.UserChange]
    ) -> Call[replies.ChangesAccepted]:
        """Set users' fields."""
        path = path_of("models", model, "users")
        return Call("PATCH", path, {"users": users}, is_repeatable=True)

    @route
    def search_items(
        self,
        model: str,
        q: str | None = None,
        *,
        limit: int | None = None,
        ids: Iterable[Id] | None = None,
        hidden: bool | None = None,
        version: int | None = None,
    ) -> Call[replies.FoundItems]:
        """Return the items that match every word of `q`, or the items with these `ids`."""
        if isinstance(ids, str):
            ids = [ids]
        # Sending no `id` would return every item. For empty `ids`, send a blank, which matches
        # none.
        listed = None if ids is None else [*map(str, ids)] or [""]
        query = {"q": q, "limit": limit, "id": listed, "hidden": hidden, "version": version}
        return Call("GET", path_of("models", model, "items"), query=query)

    @route
    def item_values(
        self, model: str, column: str, *, limit: int | None = None, version: int | None = None
    ) -> Call[replies.ItemValues]:
        """List the commonest values of an item column, as a filter would name them."""
        query = {"column": column, "limit": limit, "version": version}
        return Call("GET", path_of("models", model, "item-values"), query=query)

    @route
    def item(self, model: str, id: Id, *, version: int | None = None) -> Call[replies.ShownItem]:
        """Return an item as it is currently served."""
        return Call("GET", path_of("models", model, "items", id), query={"version": version})

    @route
    def search_users(
        self,
        model: str,
        q: str | None = None,
        *,
        limit: int | None = None,
        version: int | None = None,
    ) -> Call[replies.FoundUsers]:
        """Return the users whose id contains `q`."""
        query = {"q": q, "limit": limit, "version": version}
        return Call("GET", path_of("models", model, "users"), query=query)

    @route
    def user(self, model: str, id: Id, *, version: int | None = None) -> Call[replies.ShownUser]:
        """Return a user's history and fields."""
        return Call("GET", path_of("models", model, "users", id), query={"version": version})

    @route
    def forget_user(self, model: str, id: Id) -> Call[None]:
        """Erase a user's events and fields."""
        return Call("DELETE", path_of("models", model, "users", id), is_repeatable=True)

    @route
    def user_everywhere(self, id: Id) -> Call[replies.UserEverywhere]:
        """Return everything that any model stores about a user."""
        return Call("GET", path_of("users", id))

    @route
    def forget_user_everywhere(self, id: Id) -> Call[None]:
        """Erase a user from every model, including models that are created later."""
        return Call("DELETE", path_of("users", id), is_repeatable=True)


class SiteRoutes:
    """Scenarios, keys and tokens."""

    @route
    def scenarios(self, model: str) -> Call[replies.Scenarios]:
        """Return a model's scenarios (stored requests), by name."""
        return Call("GET", path_of("models", model, "scenarios"))

    @route
    def scenario(self, model: str, name: str) -> Call[dict[str, Any]]:
        """Return one scenario (stored request)."""
        return Call("GET", path_of("models", model, "scenarios", name))

    @route
    def set_scenario(
        self, model: str, name: str, **request: Unpack[inputs.Scenario]
    ) -> Call[dict[str, Any]]:
        """Store a request as a scenario. The one called `default` applies to every list."""
        return Call("PUT", path_of("models", model, "scenarios", name), request, is_repeatable=True)

    @route
    def remove_scenario(self, model: str, name: str) -> Call[None]:
        """Delete a scenario. Requests that name it are then refused."""
        return Call("DELETE", path_of("models", model, "scenarios", name))

    @route
    def create_key(
        self,
        name: str,
        scopes: Sequence[inputs.Scope],
        *,
        models: Sequence[str] | None = None,
        fields: Sequence[str] | None = None,
        origins: Sequence[str] | None = None,
    ) -> Call[replies.CreatedKey]:
        """Create an API key. The reply has the key itself, which is never shown again."""
        limits = without_none(models=models, fields=fields, origins=origins)
        return Call("POST", path_of("keys"), {"name": name, "scopes": scopes, **limits})

    @route
    def keys(self) -> Call[replies.Keys]:
        """Return the permissions of each stored key."""
        return Call("GET", path_of("keys"))

    @route
    def revoke_key(self, id: str) -> Call[None]:
        """Revoke an API key and the tokens that it has created."""
        return Call("DELETE", path_of("keys", id))

    @route
    def create_token(
        self,
        model: str,
        *,
        user: Id | None = None,
        visitor: Id | None = None,
        seconds: int | None = None,
    ) -> Call[replies.Token]:
        """Create a token for one person's browser."""
        body = without_none(model=model, user=user, visitor=visitor, seconds=seconds)
        return Call("POST", path_of("tokens"), body, is_repeatable=True)


class DataRoutes:
    """Routes that upload data and draft jobs. Paths are relative to the server's data root."""

    @route
    def files(self, folder: str | None = None) -> Call[replies.FolderListing]:
        """List the files and folders in the data root, or in one of its folders."""
        return Call("GET", path_of("data"), query={"folder": folder})

    @route
    def upload(
        self, source: Uploadable, path: str | None = None, *, replace: bool | None = None
    ) -> Call[replies.Uploaded]:
        """Upload a local file, bytes or a data frame, replacing any earlier upload at `path`.

        For a file, `path` defaults to its name. A frame's `path` must end in .csv or .parquet. Pass
        `replace=True` to also overwrite a file that was not created by an upload.
        """
        path, open_file = prepare_upload(source, path)
        address = path_of("data", path)
        return Call(
            "PUT",
            address,
            query={"replace": replace},
            open_file=open_file,
            is_repeatable=True,
            is_slow=True,
        )

    @route
    def sample(
        self,
        path: inputs.Paths,
        *,
        has_header: Mapping[str, bool] | None = None,
        columns: Mapping[str, Sequence[str]] | None = None,
    ) -> Call[replies.Sampled]:
        """Return the columns and first rows of the log, and of any side tables after it."""
        body = without_none(path=path, has_header=has_header, columns=columns)
        return Call("POST", path_of("samples"), body, is_repeatable=True, is_slow=True)

    @route
    def draft(
        self,
        path: inputs.Paths,
        *,
        user: str | None = None,
        item: str | None = None,
        label: str | None = None,
        has_header: Mapping[str, bool] | None = None,
        columns: Mapping[str, Sequence[str]] | None = None,
    ) -> Call[replies.Drafted]:
        """Draft a job for the log and any side tables. Roles that are not given are guessed."""
        body = without_none(path=path, user=user, item=item, label=label)
        body |= without_none(has_header=has_header, columns=columns)
        return Call("POST", path_of("drafts"), body, is_repeatable=True, is_slow=True)

    @route
    def convert_job(self, job: str | inputs.JobFile) -> Call[replies.ConvertedJob]:
        """Return a job file both as YAML and as a dict, given either."""
        body = {"text" if isinstance(job, str) else "job": job}
        return Call("POST", path_of("job-files"), body, is_repeatable=True)


class JobRoutes:
    """Jobs that train, export and evaluate. `wait` takes what these return."""

    @route
    def submit(
        self, job: inputs.JobFile, *, idempotency_key: str | None = None
    ) -> Call[replies.Job]:
        """Queue a job. Calls with the same `idempotency_key` queue it only once.

        By default each call gets a new random key.
        """
        headers = {"Idempotency-Key": idempotency_key or uuid.uuid4().hex}
        return Call("POST", path_of("jobs"), job, headers=headers, is_repeatable=True, is_slow=True)

    @route
    def export(
        self,
        model: str,
        *,
        version: int | None = None,
        promote: inputs.Promote | None = None,
        **settings: Unpack[inputs.ExportSettings],
    ) -> Call[replies.Job]:
        """Queue a job that compresses a version again."""
        body = {**settings, **without_none(version=version, promote=promote)}
        return Call("POST", path_of("models", model, "export"), body)

    @route
    def evaluate(
        self, model: str, path: str, *, versions: Sequence[int] | None = None
    ) -> Call[replies.Job]:
        """Queue a job that measures versions and the baselines on the later rows in `path`."""
        body = without_none(path=path, versions=versions)
        return Call("POST", path_of("models", model, "evaluate"), body, is_slow=True)

    @route
    def jobs(
        self,
        *,
        limit: int | None = None,
        offset: int | None = None,
        state: replies.JobState | None = None,
    ) -> Call[replies.Jobs]:
        """List jobs, the newest first."""
        query = {"limit": limit, "offset": offset, "state": state}
        return Call("GET", path_of("jobs"), query=query)

    @route
    def job(self, id: str) -> Call[replies.Job]:
        """Return a job's state, progress and result."""
        return Call("GET", path_of("jobs", id))

    @route
    def logs(self, id: str) -> Call[str]:
        """Return a job's log."""
        return Call("GET", path_of("jobs", id, "logs"))

    @route
    def job_file(self, id: str) -> Call[dict[str, Any]]:
        """Return the job file that a training job was submitted with."""
        return Call("GET", path_of("jobs", id, "job-file"))

    @route
    def cancel(self, id: str) -> Call[replies.Job]:
        """Cancel a job. A running job saves a checkpoint first, and is `cancelled` soon after."""
        return Call("POST", path_of("jobs", id, "cancel"), is_repeatable=True)

    @route
    def resume(self, id: str, *, workers: int | None = None) -> Call[replies.Job]:
        """Continue a failed or cancelled job from its last checkpoint."""
        return Call("POST", path_of("jobs", id, "resume"), without_none(workers=workers))

    @route
    def schedule(self, model: str) -> Call[replies.Schedule]:
        """Return a model's scheduled job, and when it runs."""
        return Call("GET", path_of("models", model, "schedule"))

    @route
    def set_schedule(
        self, model: str, cron: str, job: inputs.JobFile, *, timezone: str | None = None
    ) -> Call[replies.Schedule]:
        """Schedule the job to run at the times of a cron expression."""
        body = without_none(cron=cron, job=job, timezone=timezone)
        path = path_of("models", model, "schedule")
        return Call("PUT", path, body, is_repeatable=True, is_slow=True)

    @route
    def remove_schedule(self, model: str) -> Call[None]:
        """Delete a model's schedule. Jobs that it has already queued still run."""
        return Call("DELETE", path_of("models", model, "schedule"))


class ModelRoutes:
    """Routes for versions and traffic.

    A change that passes `revision` is refused unless that is still the model's current revision.
    """

    @route
    def models(self) -> Call[replies.Models]:
        """Return every model, with the full result of each version."""
        return Call("GET", path_of("models"))

    @route
    def model_summaries(self) -> Call[replies.ModelSummaries]:
        """Return every model with only its version numbers. This is cheap enough to poll."""
        return Call("GET", path_of("model-summaries"))

    @route
    def model(self, model: str) -> Call[replies.ModelInfo]:
        """Return a model's live version and the result of each version."""
        return Call("GET", path_of("models", model))

    @route
    def version(self, model: str, version: int) -> Call[replies.Result]:
        """Return a version's result: its data, metrics and size."""
        return Call("GET", path_of("models", model, "versions", version))

    @route
    def version_job_file(self, model: str, version: int) -> Call[dict[str, Any]]:
        """Return the job file that trained a version."""
        return Call("GET", path_of("models", model, "versions", version, "job-file"))

    @route
    def download_version(self, model: str, version: int, path: str | Path) -> Call[None]:
        """Save all of a version's files in one local archive, which `upload_version` takes."""
        address = path_of("models", model, "versions", version, "archive")
        return Call("GET", address, save_to=Path(path), is_slow=True)

    @route
    def upload_version(self, model: str, path: str | Path) -> Call[replies.Result]:
        """Add an archive from `download_version` as the next version. It is not made live."""
        _, open_file = prepare_upload(path, None)
        address = path_of("models", model, "versions")
        return Call("POST", address, open_file=open_file, is_repeatable=True, is_slow=True)

    @route
    def delete_version(self, model: str, version: int) -> Call[None]:
        """Delete a version. The live version and those in a traffic split cannot be deleted."""
        return Call("DELETE", path_of("models", model, "versions", version), is_slow=True)

    @route
    def promote(
        self, model: str, version: int, *, revision: str | None = None
    ) -> Call[replies.ModelInfo]:
        """Make a version live, and end any traffic split."""
        path = path_of("models", model, "live")
        return Call("PUT", path, {"version": version}, {"revision": revision}, is_slow=True)

    @route
    def rollback(self, model: str, *, revision: str | None = None) -> Call[replies.ModelInfo]:
        """Make the previous live version live again, and end any traffic split."""
        path = path_of("models", model, "rollback")
        return Call("POST", path, query={"revision": revision}, is_slow=True)

    @route
    def traffic(self, model: str) -> Call[replies.Traffic]:
        """Return the versions that serve requests, and the earlier traffic splits."""
        return Call("GET", path_of("models", model, "traffic"))

    @route
    def split_traffic(
        self, model: str, shares: Mapping[int, float], *, revision: str | None = None
    ) -> Call[replies.Traffic]:
        """Split the users among versions. The shares must add up to 1."""
        path = path_of("models", model, "traffic")
        return Call("PUT", path, {"shares": shares}, {"revision": revision}, is_slow=True)

    @route
    def end_split(self, model: str, *, revision: str | None = None) -> Call[None]:
        """End the traffic split, so that the live version serves all users."""
        path = path_of("models", model, "traffic")
        return Call("DELETE", path, query={"revision": revision}, is_slow=True)

    @route
    def online_results(
        self, model: str, *, split: int | None = None
    ) -> Call[replies.OnlineResults]:
        """Return, by version, the share of lists that led to each type of event."""
        return Call("GET", path_of("models", model, "online"), query={"split": split})

    @route
    def drift(self, model: str, *, version: int | None = None) -> Call[replies.DriftReport]:
        """Compare the rows that one server process has recently scored with the training rows."""
        return Call("GET", path_of("models", model, "drift"), query={"version": version})


class OperationsRoutes:
    """Probes and metrics."""

    @route
    def health(self) -> Call[replies.Health]:
        """Check that the server process answers, and raise if it does not."""
        return Call("GET", "/healthz")

    @route
    def ready(self) -> Call[replies.Health]:
        """Check that the live models are loaded, and raise if they are not."""
        return Call("GET", "/readyz")

    @route
    def metrics(self) -> Call[str]:
        """Return the server's metrics in Prometheus' text format."""
        return Call("GET", "/metrics")


class Routes(
    InferenceRoutes,
    LiveDataRoutes,
    SiteRoutes,
    DataRoutes,
    JobRoutes,
    ModelRoutes,
    OperationsRoutes,
):
    """All routes of the REST API."""
