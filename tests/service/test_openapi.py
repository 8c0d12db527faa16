"""The OpenAPI schema: stable operation ids, and responses that conform to it."""

import subprocess
import sys
from pathlib import Path

from tests.service.helpers import submit_job, upload_dataset, wait_for_job

CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,"
CHECKS += "response_schema_conformance"
OPERATION_IDS = [
    "activate_selector_v1_admin_selectors__version__activate_post",
    "cancel_job_v1_jobs__job_id__cancel_post",
    "create_description_v1_descriptions_post",
    "create_plan_v1_plans_post",
    "create_recommendation_v1_recommendations_post",
    "delete_dataset_v1_datasets__dataset_id__delete",
    "delete_model_v1_models__model_id__delete",
    "follow_job_v1_jobs__job_id__events_get",
    "get_curves_v1_jobs__job_id__curves_get",
    "get_dataset_v1_datasets__dataset_id__get",
    "get_file_v1_models__model_id__file_get",
    "get_job_v1_jobs__job_id__get",
    "get_model_v1_models__model_id__get",
    "get_overview_v1_admin_overview_get",
    "get_report_v1_models__model_id__report_get",
    "get_selectors_v1_admin_selectors_get",
    "health_health_get",
    "list_datasets_v1_datasets_get",
    "list_jobs_v1_jobs_get",
    "list_learners_v1_learners_get",
    "list_models_v1_models_get",
    "metrics_metrics_get",
    "predict_v1_models__model_id__predictions_post",
    "ready_ready_get",
    "replace_options_v1_datasets__dataset_id__options_put",
    "start_campaign_v1_admin_campaigns_post",
    "start_retraining_v1_admin_retrain_post",
    "submit_job_v1_jobs_post",
    "upload_dataset_v1_datasets_post",
]


def test_operation_ids_are_stable(client):
    """Generated clients derive their method names from these ids."""
    paths = client.get("/openapi.json").json()["paths"].values()
    operation_ids = [operation["operationId"] for path in paths for operation in path.values()]
    assert sorted(operation_ids) == OPERATION_IDS


def test_generated_requests_cause_no_server_error_or_schema_violation(client, admin, tmp_path):
    dataset_id = upload_dataset(client)
    job = wait_for_job(client, submit_job(client, dataset_id, kind="train", learner="tree"))
    ids = {"dataset_id": dataset_id, "job_id": job["id"], "model_id": job["model_id"]}
    # Existing ids let requests pass the 404 check, so DELETE is excluded below.
    lines = ["[parameters]", *(f'"path.{name}" = "{value}"' for name, value in ids.items())]
    (tmp_path / "schemathesis.toml").write_text("\n".join(lines))
    command = [
        Path(sys.executable).with_name("schemathesis"),
        "run",
        f"{client.base_url}/openapi.json",
    ]
    command += ["--header", f"Authorization: {admin['Authorization']}", "--checks", CHECKS]
    command += ["--phases", "examples,fuzzing", "--max-examples", "12", "--seed", "0"]
    command += ["--exclude-method", "DELETE", "--exclude-path-regex", "admin/(campaigns|retrain)"]
    command += ["--suppress-health-check", "all", "--request-timeout", "120"]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-6_000:]
