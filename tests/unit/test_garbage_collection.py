"""`disable_gc` changes process-wide state, and threads call it in any order."""

import gc

from shardkit.utils.garbage_collection import disable_gc


def test_collector_stays_disabled_until_the_last_overlapping_block_exits():
    first_block = disable_gc()
    second_block = disable_gc()
    first_block.__enter__()
    second_block.__enter__()
    first_block.__exit__(None, None, None)
    is_enabled_in_second_block = gc.isenabled()
    second_block.__exit__(None, None, None)
    assert not is_enabled_in_second_block
    assert gc.isenabled()


def test_collector_that_the_caller_disabled_stays_disabled():
    gc.disable()
    try:
        with disable_gc():
            pass
        assert not gc.isenabled()
    finally:
        gc.enable()
