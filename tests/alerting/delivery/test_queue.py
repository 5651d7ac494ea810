import random

from streamkm.alerting.delivery.queue import MAX_QUEUE_BYTES, DeliveryQueue, QueuedNotice


def make_notice(number, key="k", size=1):
    return QueuedNotice(id=str(number), key=key, body=b"x" * size, enqueue_time=0.0)


def test_full_queue_drops_oldest_notices():
    queue = DeliveryQueue()
    dropped_counts = [queue.add_notice(make_notice(i, size=MAX_QUEUE_BYTES // 4)) for i in range(6)]
    assert dropped_counts == [0, 0, 0, 0, 1, 1]
    assert [notice.id for notice in queue.list_notices()] == ["2", "3", "4", "5"]


def test_queued_id_is_not_added_again():
    queue = DeliveryQueue([make_notice(1, size=MAX_QUEUE_BYTES)])
    assert (queue.add_notice(make_notice(1)), len(queue)) == (0, 1)


def test_refusals_never_reorder_or_lose_the_notices_of_an_incident():
    for seed in range(50):
        rng, delivered = random.Random(seed), []
        notices = [make_notice(index, key=rng.choice("abcd")) for index in range(30)]
        queue = DeliveryQueue(notices)
        while queue:
            notice = queue.list_candidates()[0]
            if rng.random() < 0.5:
                queue.defer_incident(notice.key)
            else:
                queue.remove_notice(notice)
                delivered.append(notice)
        assert delivered != notices
        assert sorted(delivered, key=lambda n: n.key) == sorted(notices, key=lambda n: n.key)
