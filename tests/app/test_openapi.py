import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from recordfeed_server.sample_data import write_sample
from tests.support.http import Server


def test_options_are_shown_in_both_forms(server):
    document = server.http.get("/openapi.json").json()
    schemas = document["components"]["schemas"]
    plain, attr_value = schemas["StreamOptions"]["properties"]["batch_size"]["anyOf"]
    assert plain["type"] == "integer" and attr_value["$ref"].endswith("/AttrValue")
    assert len(schemas["AttrValue"]["properties"]) == 10
    assert "ParseSequenceExampleV2" in json.dumps(schemas["ParseRequest"])
    parameters = document["paths"]["/v1/batches"]["get"]["parameters"]
    assert {each["name"] for each in parameters} == schemas["StreamOptions"]["properties"].keys()


@pytest.mark.parametrize(
    "cases",
    [  # each nested option's wrong values are too many to list, so they are drawn
        "--phases examples,coverage --mode positive",
        "--phases fuzzing --mode all --max-examples 40",
    ],
)
def test_schemathesis_finds_no_server_error_and_no_error_of_another_shape(tmp_path, cases):
    if not (program := shutil.which("schemathesis", path=Path(sys.executable).parent)):
        pytest.skip("needs schemathesis")
    (root := tmp_path / "root").mkdir()
    write_sample(root)
    # An endless stream would never return, so the hook keeps every one finite. It also points
    # most requests at real files, where random patterns would stop at `not_found`.
    (tmp_path / "hooks.py").write_text("""
import schemathesis

@schemathesis.hook
def before_call(context, case, kwargs):
    for options in (case.body, case.query):
        if isinstance(options, dict) and options:
            if len(str(options.get("file_pattern"))) % 4:
                options["file_pattern"] = "train-*"
            if case.path == "/v1/batches":
                options |= {"max_batches": 1, "num_epochs": 1}
""")
    with Server(root, env={"RECORDFEED_STATE_DIR": str(tmp_path / "state")}) as server:
        checks = "not_a_server_error,response_schema_conformance,content_type_conformance"
        flags = f"--checks {checks} --seed 1 {cases}"
        result = subprocess.run(
            [program, "run", f"{server.url}/openapi.json", *flags.split()],
            cwd=tmp_path,
            env={"SCHEMATHESIS_HOOKS": "hooks", "PYTHONPATH": str(tmp_path)},
            capture_output=True,
            text=True,
        )
        assert result.returncode == 0, result.stdout[-9000:] + server.log()[-3000:]
        assert "Traceback" not in server.log()
        assert "started: source='train-*'" in server.log()


def test_probes_answer_head_and_a_wrong_method_is_told_all_the_right_ones(server):
    for probe in ("/healthz", "/readyz"):
        response = server.http.head(probe)
        assert (response.status_code, response.content) == (200, b"")
    for path, allowed in {"/v1/batches": "GET, POST", "/v1/streams/a": "GET, DELETE"}.items():
        response = server.http.put(path)
        assert (response.status_code, response.headers["allow"]) == (405, allowed)
