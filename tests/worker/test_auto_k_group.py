"""An automatic k that changes while two workers of a group are running."""

from streamkm.storage import edits
from streamkm.storage.segment_names import get_current_names
from tests.support.process import wait_until
from tests.support.worker_group import (
    CENTERS,
    get_metric,
    is_ready,
    make_events,
    split_into_batches,
)

CHUNK_SIZE = 3000


def test_running_group_adds_and_removes_a_segment(group):
    group, event_count = group(partitions=2, model={"k": "auto", "half_life": 100_000}), 0
    workers = [group.start_worker() for _ in range(2)]
    wait_until(
        lambda: all(is_ready(w) and get_metric(w, "streamkm_partitions") for w in workers), 120
    )

    def produce_until_k(segments, min_count):
        nonlocal event_count
        for _ in range(10):
            batches = split_into_batches(make_events(CHUNK_SIZE, event_count, segments), 100)
            for partition in range(2):
                group.produce(batches[partition::2], partition=partition)
            event_count += CHUNK_SIZE
            checkpoint = group.wait_until_counted(event_count, workers[0])
            if (
                checkpoint.model.settings.cluster_count == len(segments)
                and event_count >= min_count
            ):
                break
        assert checkpoint.model.settings.cluster_count == len(segments)
        return checkpoint

    model = produce_until_k((0, 1, 2), min_count=9000).model
    clusters = model.assign_rows(CENTERS[:3]).cluster.tolist()
    for index, cluster in enumerate(clusters):
        edits.set_segment_name(group.config, None, cluster, str(index))
    produce_until_k((0, 1, 2, 3), min_count=0)
    checkpoint = produce_until_k((1, 2, 3), min_count=0)

    names = get_current_names(checkpoint.segment_names, checkpoint.model.state.scorer)
    assert names == {clusters[1]: "1", clusters[2]: "2"}
    assert {result["id"] for result in group.read_results(event_count)} == set(range(event_count))
    assert [worker.stop() for worker in workers] == [0, 0]
