"""The in-memory search index against a full scan, while another connection changes the store."""

from dataclasses import replace

import numpy as np
import pytest

from tests.support.stores import (
    KEY_VARIABLE,
    OLD_KEY,
    RELEASE_FIXTURES,
    TARGET_AUDIO,
    copy_release_store,
    open_verifier,
    run_sql,
)
from voxkin import Speakers, load_model
from voxkin.store.store import SpeakerRecord, Store, write_speakers
from voxkin.workflows.search_index import SearchIndex

TOP_K = 3


@pytest.fixture(scope="module")
def model():
    return load_model(RELEASE_FIXTURES / "ivector.voxkin")


@pytest.fixture(scope="module")
def probe(model):
    return model.prepare(TARGET_AUDIO)


def get_embedding(model, probe):
    return probe.get_subsystem_probe(model.subsystems["voice"]).system_probe.weighted_sum


def write_embeddings(store, fingerprint, embeddings):
    template = SpeakerRecord("", fingerprint, "revision", 1, None, 0, 0, b"", "")
    entries = [
        (replace(template, name=name, id=name, sketch=np.asarray(embedding, "<f2").tobytes()), b"")
        for name, embedding in embeddings.items()
    ]
    with store.database.begin_transaction(write=True) as connection:
        write_speakers(connection, entries, lambda _: b"model")


def scan_embeddings(embeddings, query):
    if len(embeddings) <= TOP_K:
        return sorted(embeddings)
    unranked_names = [name for name, embedding in embeddings.items() if not len(embedding)]
    ranking = sorted(
        (-float(embedding @ query), name) for name, embedding in embeddings.items() if len(embedding)
    )
    return sorted(unranked_names + [name for _, name in ranking[:TOP_K]])


def test_index_after_random_writes_selects_as_full_scan(model, probe, store_location, monkeypatch):
    monkeypatch.setenv(KEY_VARIABLE, OLD_KEY)
    writer = Store(store_location)
    monkeypatch.setattr(writer.database, "erase_stale_copies", lambda _: None)
    search_index = SearchIndex(Store(store_location))
    query = get_embedding(model, probe)
    generator = np.random.default_rng(0)
    # Few distinct vectors, so that there are ties. The empty one can't be ranked.
    vectors = [*generator.normal(size=(20, len(query))).astype("<f2").astype(float), np.zeros(0)]
    expected = {}
    for _ in range(25):
        names = [f"s{index}" for index in generator.choice(60, 10, replace=False)]
        written = {name: vectors[generator.integers(len(vectors))] for name in names[:5]}
        write_embeddings(writer, model.fingerprint, written)
        write_embeddings(writer, "another model", {names[5]: vectors[0]})
        writer.delete_speaker(names[6])
        expected = {name: vector for name, vector in (expected | written).items() if name not in names[5:7]}

        assert search_index.count_speakers()[model.fingerprint] == len(expected)
        index = search_index.get_index(model)
        assert sorted(index.list_names()) == sorted(expected)
        assert index.select_candidates(probe, TOP_K) == scan_embeddings(expected, query)
        members = {name: vector for name, vector in expected.items() if "1" in name and name != names[0]}
        actual = index.select_candidates(probe, TOP_K, [*members, names[0], "unknown"], names[0])
        assert actual == scan_embeddings(members, query)


@pytest.mark.parametrize("has_later_write", [False, True])
def test_index_after_database_rollback_has_restored_speakers(model, probe, tmp_path, has_later_write):
    store_path = tmp_path / "voices.db"
    store = Store(store_path)
    search_index = SearchIndex(store)
    embedding = get_embedding(model, probe)
    write_embeddings(store, model.fingerprint, {"a": embedding, "b": embedding})
    for table in ("speakers", "speakers_version"):
        run_sql(store_path, f"CREATE TABLE earlier_{table} AS SELECT * FROM {table}")
    store.delete_speaker("a")
    assert search_index.get_index(model).list_names() == ["b"]
    for table in ("speakers", "speakers_version"):
        run_sql(store_path, f"REPLACE INTO {table} SELECT * FROM earlier_{table}")
    if has_later_write:
        write_embeddings(store, model.fingerprint, {"b": embedding})
    assert sorted(search_index.get_index(model).list_names()) == ["a", "b"]


@pytest.mark.parametrize("lost_name", ["b", "c"])
def test_index_after_rollback_with_same_speaker_count_selects_restored_speaker(
    model, probe, tmp_path, lost_name
):
    store_path = tmp_path / "voices.db"
    store = Store(store_path)
    search_index = SearchIndex(store)
    embedding = get_embedding(model, probe)
    write_embeddings(store, model.fingerprint, {"a": 0.5 * embedding, "b": embedding})
    run_sql(store_path, "CREATE TABLE earlier_speakers AS SELECT * FROM speakers")
    store.delete_speaker("b")
    write_embeddings(store, model.fingerprint, {lost_name: -embedding})
    assert search_index.get_index(model).select_candidates(probe, 1) == ["a"]
    run_sql(store_path, "DELETE FROM speakers")
    run_sql(store_path, "INSERT INTO speakers SELECT * FROM earlier_speakers")
    write_embeddings(store, model.fingerprint, {"d": -embedding})
    assert search_index.get_index(model).select_candidates(probe, 1) == ["b"]


def test_identify_after_deletion_and_import_by_other_connection_follows_both(tmp_path):
    store_path = copy_release_store(tmp_path)
    verifier = open_verifier(store_path)
    expected = verifier.identify(TARGET_AUDIO)
    assert expected.ranked[0].name == "alice"
    Speakers(store_path).delete("alice")
    result = verifier.identify(TARGET_AUDIO)
    assert result.ranked == expected.ranked[1:]
    assert result.threshold < expected.threshold
    Speakers(store_path).import_from(RELEASE_FIXTURES / "store.db")
    assert verifier.identify(TARGET_AUDIO) == expected
