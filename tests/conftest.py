import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Ray's test takes longest, so it goes first. That also keeps it apart from the other servers,
    which could take its port in the time before Ray binds it."""
    items.sort(key=lambda item: item.path.name != "test_cluster.py")


@pytest.fixture(scope="session")
def checkpoint(tmp_path_factory):
    """checkpoint("gpt2", seed=1) is the folder of a tiny model. Copy it before changing it."""
    import tiny

    made = {}

    def make(kind="llama", **options):
        key = repr((kind, sorted(options.items())))
        if key not in made:
            made[key] = tiny.save(tmp_path_factory.mktemp(kind), kind, **options)
        return made[key]

    return make
