import functools

import pytest

from outrider import Model
from outrider.cluster import connection


@pytest.mark.parametrize(
    ("nodes", "engines", "given", "expected"),
    [([8], 4, None, 100), ([8, 8], 4, None, 200), ([8], 4, 7, 7), ([8, 8], None, None, None)],
)
def test_the_engines_on_a_node_share_its_memory(monkeypatch, nodes, engines, given, expected):
    def kv_memory_of(model, **options):
        return options["kv_memory"]

    monkeypatch.setattr(connection, "usable_memory", lambda: 800)
    monkeypatch.setattr(connection, "Engine", kv_memory_of)
    recipe = functools.partial(kv_memory_of, Model("name"), threads=None, kv_memory=given)
    assert connection._share(nodes, recipe, engines, None).recipe() == expected
