import resource
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from streamkm.config.model_settings import ModelSettings
from streamkm.errors import ConfigError, SnapshotError
from streamkm.model.model import Model
from streamkm.storage import snapshot
from tests.support.streams import make_blobs

CENTERS = np.array([[0.0, 0], [30, 0], [0, 30], [30, 30], [30, 36]])


def create_trained_model(k):
    rows = make_blobs(np.random.default_rng(0), CENTERS, 6000)[0]
    model = Model(ModelSettings(names=("a", "b"), k=k, scale="none"))
    model.seed_centers(rows)
    model.apply_summary(model.score_batch(rows)[1])
    return model


def test_increasing_k_keeps_cluster_numbers():
    model = create_trained_model(4)
    numbers = model.assign_rows(CENTERS).cluster
    notices = model.apply_settings(msgspec.structs.replace(model.settings, k=5))
    after = model.assign_rows(CENTERS).cluster
    assert after[:3].tolist() == numbers[:3].tolist()
    assert set(after[3:]) == {numbers[3], 4}
    assert [notice.clusters for notice in notices] == [(4,)]


def test_decreasing_k_merges_nearest_clusters_and_reports_renumbering():
    model = create_trained_model(5)
    before = model.assign_rows(CENTERS).cluster
    notices = model.apply_settings(msgspec.structs.replace(model.settings, k=4))
    after = model.assign_rows(CENTERS).cluster
    assert after[3] == after[4]
    assert len(set(after)) == 4
    renumbered = {new for old, new in zip(before[:3], after[:3], strict=True) if old != new}
    assert {n.clusters[0] for n in notices if n.kind == "reseed"} == renumbered | {after[3]}
    assert [n.clusters for n in notices if n.kind == "removal"] == [(4,)]
    assert model.event_count == 6000


def test_reused_cluster_number_gets_new_generation():
    model = create_trained_model(5)
    for k in (4, 5):
        model.apply_settings(msgspec.structs.replace(model.settings, k=k))
    assert model.generations[4] == 1


def test_different_features_are_rejected():
    model = create_trained_model(4)
    with pytest.raises(ConfigError, match=r"\['a', 'b'\], not \['a', 'c'\]"):
        model.apply_settings(msgspec.structs.replace(model.settings, names=("a", "c")))


def test_rollback_removes_adopted_segment_without_reusing_generation():
    model = create_trained_model(5)
    old, attack = Model.from_sections(model.to_sections()), np.full((500, 2), 500.0)
    (adoption,) = [
        n for n in model.apply_summary(model.score_batch(attack)[1]) if n.details["adopted"]
    ]
    assert not model.assign_rows(attack).outlier.any()
    old.roll_back_from(model)
    assert old.assign_rows(attack).outlier.all()
    assert old.generations[adoption.clusters[0]] == 2
    assert old.event_count == 6500


@pytest.mark.parametrize(
    ("corrupt", "message"),
    [
        (lambda data: data[:-1], "checksum"),
        (lambda data: b"a,b\n1,2\n" * 10, "not a streamkm snapshot"),
        (lambda data: data[:9] + b"\x07" + data[10:], "format 7"),
    ],
)
def test_corrupt_snapshot_error_names_cause(corrupt, message):
    with pytest.raises(SnapshotError, match=message):
        snapshot.decode_snapshot(
            corrupt(snapshot.encode_snapshot(create_trained_model(4).to_sections())), "the file"
        )


def fuzz_snapshots(round_count):
    """Load corrupt sections that have a valid checksum, and score with each model that loads."""
    rng, sections = np.random.default_rng(0), create_trained_model(4).to_sections()
    rows, rejected_count = make_blobs(rng, CENTERS, 1100)[0], 0
    for _ in range(round_count):
        name = rng.choice(["model", "model", "sample"])
        data = bytearray(sections[name])
        for index in rng.integers(len(data) if name == "model" else 40, size=rng.integers(1, 4)):
            data[index] = rng.integers(256)
        try:
            model = Model.from_sections(
                snapshot.decode_snapshot(
                    snapshot.encode_snapshot(sections | {name: data}), "fuzz_snapshots"
                )
            )
        except SnapshotError:
            rejected_count += 1
        else:
            assert set(model.assign_rows(rows).cluster) <= set(range(4))
    assert 0 < rejected_count < round_count


@pytest.mark.integration
def test_fuzzed_snapshots_neither_crash_nor_hang():
    def limit_memory():
        resource.setrlimit(resource.RLIMIT_DATA, (2 << 30, 2 << 30))

    code = "from tests.model.test_migration import fuzz_snapshots; fuzz_snapshots(3000)"
    subprocess.run([sys.executable, "-c", code], check=True, preexec_fn=limit_memory, timeout=240)
