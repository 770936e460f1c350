import dataclasses

from qtrain.formats.base import format_from_spec
from qtrain.formats.block_fp8 import BlockFp8


def test_a_subclass_of_a_format_is_found_by_its_spec():
    @dataclasses.dataclass(frozen=True)
    class Tagged(BlockFp8):
        tags: tuple[int, ...]

    form = Tagged(4, 8, 2, 2, (1, 2))
    assert format_from_spec(form.to_spec()) == form
