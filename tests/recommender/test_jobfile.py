import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from recommender.config.loader import job_as_yaml, parse_job, parse_job_text, read_job
from recommender.errors import InputError
from recommender.models.registry import family_of
from tests.support.shop import BUYS, CLICKS, but
from training.machine import Machine, hardware_for

TEXT = (
    """name: café.v2
task: binary
data:
  train: logs\\day.csv
  filter: [{column: id, in: [007, 7.0, 1e3, NA, no, 9007199254740993, null]}]
label: y
user: u
""".replace("café", "cafe")
    + "# café\n"
)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_ids_stay_as_written_in_a_file_from_windows(tmp_path, encoding):
    (path := tmp_path / "job.yaml").write_bytes(TEXT.replace("\n", "\r\n").encode(encoding))
    assert read_job(path).data.filter[0].among == [
        "007",
        "7",
        "1e3",
        "NA",
        "no",
        "9007199254740993",
        None,
    ]


def test_json_with_tabs_and_the_stored_form_give_the_same_job(tmp_path):
    (path := tmp_path / "job.json").write_text(json.dumps(CLICKS, indent="\t"))
    assert read_job(path) == parse_job(CLICKS) == parse_job(parse_job(CLICKS).stored())


@pytest.mark.parametrize(
    ("text", "message"),
    [("name: a\nname: b", "line 2.*twice"), ("a: [", "line 1"), ("- a", "must hold keys")],
)
def test_broken_yaml(tmp_path, text, message):
    (path := tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=message):
        read_job(path)


@pytest.mark.parametrize(
    ("job", "message"),
    [
        (but(CLICKS, train={"epoch": 1}), "train: unknown key 'epoch'. Did you mean 'epochs'"),
        (but(CLICKS, task="binry"), "task: .*Did you mean 'binary'"),
        (but(CLICKS, name="../up"), "name: should be up to 64"),
        (but(CLICKS, label=None), "label: is required"),
        (but(CLICKS, features={"click": "id"}), "features.click: .*give the answer away"),
        (
            but(CLICKS, features={"wait": {"type": "number", "dim": 8}}),
            "features.wait: 'dim' does not apply",
        ),
        (but(CLICKS, features={"wait": "nunber"}), "features.wait.type: .*Did you mean 'number'"),
        (
            but(CLICKS, features={"tags": {"seperator": ";"}}),
            "features.tags: unknown key 'seperator'. Did you mean 'separator'",
        ),
        (
            but(CLICKS, features={"city": {"pooling": "sum"}}),
            "features.city: 'pooling' does not apply",
        ),
        (
            but(CLICKS, features={"tags": {"type": "ids", "pooling": "max"}}),
            "features.tags.pooling: should be",
        ),
        (but(CLICKS, model={"type": "dcm"}), "model.type: should be .*Did you mean 'dcn'"),
        (but(CLICKS, model={"layer": [8]}), "model: unknown key 'layer'. Did you mean 'layers'"),
        (but(CLICKS, model={"type": "two_tower"}), "model.type: .*needs dcn, dlrm or deepfm"),
        (but(CLICKS, model={"typ": None}), "model: unknown key 'typ'. Did you mean 'type'"),
        (but(CLICKS, features={"city": {"typo": None}}), "features.city: unknown key 'typo'"),
        (but(CLICKS, features={"user": "idd"}), "features.user.type: should be"),
        (but(CLICKS, features={"user": "ids"}), "features.user: the user must have type id"),
        (but(CLICKS, features={"tags": {"separator": b"\xff"}}), "features.tags.separator"),
        (but(CLICKS, export={"bits": 3}), "export.bits"),
        (but(CLICKS, train={"hard_negatives": 5}), "only to retrieval"),
        (but(CLICKS, data={"filter": [{"column": "a"}]}), r"data.filter\[0\]: needs one of"),
        (but(BUYS, model={"type": "dcn"}), "model.type: .*needs auto, two_tower"),
        *(
            (but(CLICKS, model={"dim": d}), f"model.dim: .*nearest is {n}")
            for d, n in ((1, 4), (6, 8), (10, 12), (1028, 1024))
        ),
    ],
)
def test_a_mistake_is_named(job, message):
    with pytest.raises(InputError, match=message):
        family_of(parse_job(job))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train": {"optimizer": "adam"}}, "train.optimizer: adam needs CUDA"),
        ({"train": {"device": "cuda"}}, "train.device: no GPU"),
        ({"train": {"workers": 5}}, "train.workers: 5 workers need 5 CPUs, but the cluster has 4"),
        ({"tables": {"cache_fraction": 0.5}}, "tables.cache_fraction: needs CUDA"),
        ({"tables": {"sharding": "data_parallel", "dtype": "fp16"}}, "tables.sharding"),
        (
            {"features": {"city": {"dim": 8}, "tags": {"type": "ids", "table": "city", "dim": 4}}},
            "dim: differs",
        ),
    ],
)
def test_what_the_device_cannot_honour_is_refused(changes, message):
    with pytest.raises(InputError, match=message):
        hardware_for(parse_job(but(CLICKS, **changes)), [Machine(4, 8 << 30)])


def nested_aliases(first, joined):
    lines = [f"a0: &a0 {first}"]
    lines += [f"a{n}: &a{n} " + joined.format(", ".join([f"*a{n - 1}"] * 9)) for n in range(1, 7)]
    return "\n".join(lines)


@pytest.mark.parametrize(
    "text",
    [
        nested_aliases("[x]", "[{}]"),
        nested_aliases("{k: v}", "{{<<: [{}]}}"),
        "name: &self [*self]",
    ],
    ids=["lists", "merges", "endless"],
)
def test_aliases_cannot_multiply_a_job_file(tmp_path, text):
    (path := tmp_path / "job.yaml").write_text(text)
    with pytest.raises(InputError, match=r"job.yaml, line \d+: aliases repeat more than 1 MiB"):
        read_job(path)


def test_a_key_with_no_value_takes_its_default():
    features = {"tags": {"type": "ids", "separator": None}, "city": {"pooling": None}}
    family = family_of(parse_job(but(CLICKS, features=features, model={"dim": None})))
    assert (family.options.dim, family.schema.separator("tags")) == (16, "|")


def test_aliases_still_share_options(tmp_path):
    features = "features: {a: &small {dim: 8}, b: *small, c: {<<: *small, type: ids}}"
    (path := tmp_path / "job.yaml").write_text(TEXT + features)
    assert [options.dim for options in read_job(path).features.values()] == [8, 8, 8]


def test_a_data_file_is_not_parsed_as_a_job_file(tmp_path):
    (path := tmp_path / "log.csv").write_bytes(b"@" * (17 << 20))
    with pytest.raises(InputError, match="larger than 16 MiB"):
        read_job(path)


@pytest.mark.parametrize(("section", "last"), [("train", "refit"), (None, "keep_events")])
def test_every_valid_key_is_listed(section, last):
    job = but(CLICKS, **{section: {"zzz": 1}}) if section else CLICKS | {"zzz": 1}
    with pytest.raises(InputError, match=rf"Choose from .*, '{last}'\.$"):
        parse_job(job)


def test_a_list_too_long_to_give_says_how_many_are_left():
    with pytest.raises(InputError, match=r"Choose from .*' and \d+ more\.$"):
        family_of(parse_job(but(CLICKS, features={"at": {"type": "time", "timezone": "?" * 9}})))


@given(
    st.lists(st.text(min_size=1) | st.sampled_from(["~", "null", "007", "<<", "no"]), max_size=4)
)
def test_a_job_written_as_yaml_reads_back_the_same(values):
    job = but(CLICKS, data={"filter": [{"column": "city", "not_in": values}]})
    job["features"] = {name: "id" for name in values if name.isprintable() and name.strip()}
    assert parse_job_text(job_as_yaml(job), "job.yaml") == parse_job(job)


def test_a_job_file_that_is_not_unicode_is_refused_and_not_guessed_at(tmp_path):
    (path := tmp_path / "job.yaml").write_bytes("name: café".encode("cp1252"))
    with pytest.raises(InputError, match="job.yaml is not Unicode text. Save it as UTF-8"):
        read_job(path)
