"""What /v1/schema adds to the specs, and how it takes several sources."""

from tests.support.records import example, flip_bit, write_ids, write_records


def schema(server, **options):
    response = server.http.post("/v1/schema", json=options)
    assert response.status_code == 200, response.text
    return response.json()


def test_values_are_described_unless_inference_is_waiting(server, folder):
    write_ids(folder, [4, 4])
    flip_bit(folder / "part-00001", 14)
    found = schema(server, file_pattern=folder.name)
    seen = found["statistics"]["features"]["id"]
    assert (seen["min"], seen["max"], seen["mean"], seen["non_finite"]) == (0, 7, 24 / 7, 0)
    assert "part-00001', record 0" in found["damage"]
    assert (found["splits"], found["class_names"], found["warnings"]) == (None, None, [])
    quick = schema(server, file_pattern=folder.name, features="auto")
    assert "mean" not in quick["statistics"]["features"]["id"]
    assert schema(server, file_pattern=folder.name, features="auto", values=True) == found


def test_a_weak_shuffle_is_a_warning_wherever_the_values_are_described(server, folder):
    for label in range(64):
        write_records(folder / str(label), [example(id=[label])] * 400)
    [warning] = schema(server, file_pattern=folder.name)["warnings"]
    assert warning["code"] == "weak_shuffle"
    assert schema(server, file_pattern=folder.name, features="auto")["warnings"] == []


def test_sources_are_inferred_together_paused_ones_too(server, folder):
    write_records(folder / "web", [example(id=[1], stars=[2])])
    write_records(folder / "code", [example(id=[2, 3], stars=[0.5])])
    sources = {name: {"file_pattern": f"{folder.name}/{name}"} for name in ("web", "code")}
    sources["code"]["weight"] = 0
    found = schema(server, sources=sources, features=["i*"], values=True)
    assert found["features"] == {"id": {"dtype": "int64", "kind": "ragged"}}
    assert found["statistics"]["records"] == 2
    assert found["sources"]["code"]["statistics"]["features"]["id"]["mean"] == 2.5
    message = server.error(400, "/v1/schema", sources=sources)["message"]
    assert "'stars' is float32 in the source 'code', but int64 in 'web'" in message
    absent = sources | {"web": {"file_pattern": f"{folder.name}/absent"}}
    assert server.error(404, "/v1/schema", sources=absent)["source"] == "web"
