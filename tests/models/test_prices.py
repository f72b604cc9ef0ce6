"""Prices are looked up once, but not kept past the list that they came from."""

from genai_prices import data_snapshot

from podwall.work.prices import ModelName, Prices


def test_a_list_that_the_program_installs_later_is_used(monkeypatch):
    model = ModelName("gpt-4o", "openai")
    assert Prices().of(model, 0) is not None
    monkeypatch.setattr(data_snapshot, "_custom_snapshot", data_snapshot.DataSnapshot([], False))
    assert Prices().of(model, 0) is None
