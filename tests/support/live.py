"""Live data without a server: the routes' own checks, the log, and a version behind it."""

from embeddings.keys import keys_of
from recommender.config.filters import Condition
from recommender.inference.query import ItemQuery, UserQuery
from service.live import intake, users
from service.live.follower import LogCursor
from service.live.opening import open_log

LATER = 1_701_200_000  # just after the last of `shop.walks`


class Live:
    """Serves a version as a process that has just started would, and follows each write."""

    def __init__(self, home, name, version=None):
        self.name = name
        self.log = open_log(home.state, writable=True)
        self.model = home.load(name, version)
        self.cursor = LogCursor()
        self.follow()

    def follow(self):
        self.cursor.advance(self.log, self.model, self.log.heads().get(self.name, 0))

    def events(self, events):
        read = intake.read_events(events, self.model.spec)
        taken = intake.record_events(self.log, self.name, read, self.model)
        self.follow()
        return taken

    def had(self, user, *items, time=LATER, **more):
        """One a second."""
        return self.events(
            [{"user": user, "item": item, "time": time + n} | more for n, item in enumerate(items)]
        )

    def change(self, subject, *changes):
        taken = intake.record_changes(self.log, self.name, subject, changes, self.model)
        self.follow()
        return taken.new_fields

    def item(self, id, hidden=None, **fields):
        return self.change("item", {"id": id, "hidden": hidden, "fields": fields})

    def forget(self, user):
        self.log.forget(self.name, user)
        self.follow()

    def recommend(
        self, user=None, history=(), exclude_seen=None, reranker=None, context=None, **selection
    ):
        asked = UserQuery(user, history, context, exclude_seen)
        return self.model.recommender.recommend(asked, query(**selection), reranker)

    def similar(self, item, **selection):
        return self.model.recommender.similar(item, query(**selection))

    def predict(self, **row):
        return self.model.predictor.predict([row])

    def profile(self, user):
        return users.profile(self.log, self.model, user)

    def history(self, user):
        return [entry["item"] for entry in self.profile(user).history]

    def served_history(self, user):
        """As the model is shown it, where `history` is as the route shows it."""
        data = self.model.served.data
        return data.catalogue.ids(data.log.histories(keys_of([user])).seen.ids)

    def fields(self, item, *names):
        return self.recommend(candidates=[item], fields=names).fields[0]


def query(filter=(), **selection):
    return ItemQuery(filter=[Condition.model_validate(each) for each in filter], **selection)
