"""`missing_values` as a form field and as JSON."""

import pytest

CONTENT = "x,y\n" + "".join(f"{x},{'ab'[x % 2]}\n" for x in [-999, -99, -99, 3, 4, 7] * 10)


@pytest.mark.parametrize(
    ("fields", "expected"), [("-999,-99", 30), (["-999", "-99"], 30), ("-999", 10), ("", 0)]
)
def test_a_form_takes_one_field_or_several(client, fields, expected):
    response = client.post(
        "/v1/descriptions", data={"missing_values": fields}, files={"file": ("t.csv", CONTENT)}
    )
    assert response.json()["columns"][0]["missing"] == expected


@pytest.mark.parametrize(
    ("values", "expected"), [("-999,-99", 30), ([-999, "-99"], 30), ([-99], 20), ([], 0)]
)
def test_json_takes_a_string_or_a_list(client, values, expected):
    dataset_id = client.post("/v1/datasets", files={"file": ("t.csv", CONTENT)}).json()["id"]
    response = client.put(f"/v1/datasets/{dataset_id}/options", json={"missing_values": values})
    assert response.json()["columns"][0]["missing"] == expected
