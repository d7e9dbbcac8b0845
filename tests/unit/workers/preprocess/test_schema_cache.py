"""The schema cache is limited by bytes, not by its number of entries."""

from tokenbus.workers.preprocess.schema_cache import MAX_CACHE_BYTES, SchemaCache


def test_cache_evicts_by_size_and_skips_oversized_entry():
    built_sizes = []
    cache = SchemaCache(built_sizes.append, get_size=lambda size, _: size)
    oversized = MAX_CACHE_BYTES + 1
    for size in (1, oversized, oversized, 1, MAX_CACHE_BYTES, 1):
        cache.get_value(size)
    assert built_sizes == [1, oversized, oversized, MAX_CACHE_BYTES, 1]
