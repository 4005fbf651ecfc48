"""The names that are stored. A failure here means a new format, with a migration and a fixture."""

import json
import shutil
import tarfile
from dataclasses import fields, replace

import pytest

from recommender.data.rows import EncodedRows, LabelledRows
from recommender.features.registry import FEATURE_TYPES
from recommender.features.schema import Calibration
from recommender.inference.lists.recommend import Recommender
from recommender.inference.predict import Predictor
from recommender.inference.query import ItemQuery, UserQuery
from recommender.inference.served import ServedModel
from recommender.models.neural.batches import ItemRows, ValidationUsers
from recommender.models.registry import MODEL_TYPES
from recommender.models.sequence.examples import SequenceExamples
from recommender.models.two_tower.retrieval_examples import TwoTowerExamples
from recommender.store.formats import FORMAT_VERSION
from recommender.store.manifest import Manifest
from recommender.store.upgrade import upgrade
from tests.support import shop
from tests.support.processes import REPOSITORY


def unpacked(version, folder):
    with tarfile.open(REPOSITORY / f"tests/fixtures/format-{version}.tar.gz") as archive:
        archive.extractall(folder, filter="data")
    return folder / "home" / "models"


@pytest.mark.parametrize(
    ("rows_type", "arrays"),
    [
        (LabelledRows, "label weight user item time position lists"),
        (ItemRows, "count part"),
        (ValidationUsers, "user"),
        (TwoTowerExamples, "history_start history_size group_start group_size targets"),
        (SequenceExamples, "history_start run_start run_size"),
    ],
)
def test_the_arrays_of_a_stopped_jobs_shards(rows_type, arrays):
    inherited = {field.name for field in fields(EncodedRows)}
    assert {field.name for field in fields(rows_type)} - inherited == set(arrays.split())


@pytest.mark.parametrize("name", ["clicks", "stars", "buys"])
def test_format_1_migrates_to_the_manifest_that_its_job_gives_today(tmp_path, name):
    old = Manifest.read(unpacked(1, tmp_path / "old") / name / "1")
    new = Manifest.read(unpacked(6, tmp_path / "new") / name / "1")
    assert old.format_version == FORMAT_VERSION
    targets = [replace(each, range=None, calibration=Calibration()) for each in new.data.targets]
    changes = {"targets": targets, "time_formats": old.data.time_formats}
    changes |= {"row_hashing": old.data.row_hashing, "has_positives": name != "clicks"}
    assert old.data == new.data.model_copy(update=changes)

    ((before,), (now,)) = old.components, new.components
    options = now.options | {"linear": False} if targets else now.options
    assert before == now.model_copy(update={"folder": "", "options": options})


def test_a_migrated_manifest_has_all_that_is_written_today(tmp_path):
    folder = unpacked(6, tmp_path) / "clicks" / "1"
    stored = upgrade(json.loads((folder / "manifest.json").read_text()))
    manifest = Manifest.read(folder)
    assert {feature.type for feature in manifest.data.features} >= {"id", "ids", "number", "time"}
    assert type(manifest.data).of(manifest.data.load()).model_dump(mode="json") == stored["data"]
    for feature in manifest.data.features:
        assert set(FEATURE_TYPES[feature.type].Settings.model_fields) == set(feature.settings)


def test_a_version_of_two_components_serves_each_protocol_from_the_last_that_has_it(copied):
    from tests.support.toy_family import CoCountFamily

    try:
        job = shop.BUYS | {"model": {"type": "cocount"}, "features": {}, "train": {}}
        toy = copied.load("buys", copied.train(job).version)
        towers = copied.load("buys", 1)
        shutil.copytree(copied.component("buys"), towers.folder / "components/cocount")
        components = [*towers.manifest.components, *toy.manifest.components]
        both = Predictor(ServedModel.load(towers.folder, towers.served.data, components, "cpu"))
    finally:
        del MODEL_TYPES[CoCountFamily.name]

    request = UserQuery("u1"), ItemQuery()
    assert Recommender(both).recommend(*request) == toy.recommender.recommend(*request)
    assert both.predict([{"user": "u1"}]) == towers.predictor.predict([{"user": "u1"}])
