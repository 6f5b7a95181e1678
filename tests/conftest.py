import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


def pytest_collection_modifyitems(items):
    """Files that start servers take longest. Left to the end, they would keep the rest waiting."""
    items.sort(key=lambda item: item.path.name not in ("test_cluster.py", "test_command.py"))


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
