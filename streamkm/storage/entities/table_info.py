"""What a group's model snapshot records about the group's entities."""

import msgspec


class EntityTableInfo(msgspec.Struct, frozen=True):
    """Identifies one table of entities. It lasts until `streamkm model` discards the entities.

    Attributes:
        number: Greater than that of every earlier table. Each block and commit has it.
        schema: The encoded features that the aggregates were defined by.
        initial_commits: An encoded `EntityCommit` for each entity partition, from which its first
            owner starts. Their number is fixed, so adding input partitions splits no entity.
        input_offsets: The input offsets at its creation; None if it has a model file's entities.
        earlier_schemas: The value of `schema` before each change of the features.
    """

    number: int
    schema: bytes
    initial_commits: tuple[bytes, ...]
    input_offsets: dict[int, int] | None = None
    earlier_schemas: tuple[bytes, ...] = ()

    @property
    def schema_version(self) -> int:
        """The number of changes of the features. Each block has the one it was written with."""
        return len(self.earlier_schemas)

    @property
    def partition_count(self) -> int:
        """The number of entity partitions."""
        return len(self.initial_commits)


def get_count_key(entity_partition: int) -> int:
    """Return the key in `Progress.offsets` of the events counted in an entity partition.

    The n-th event that a partition aggregates is the same after any restart, so the model tracks
    these counts exactly as it tracks the offsets of input partitions, whose keys are not negative.
    """
    return -1 - entity_partition


def select_input_offsets(offsets: dict[int, int]) -> dict[int, int]:
    """Return `Progress.offsets` without the entries of `get_count_key`."""
    return {partition: offset for partition, offset in offsets.items() if partition >= 0}
