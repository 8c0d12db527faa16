// Training jobs: submission, progress and downloads.

import { downloadFile, requestJson, toFormData } from "./api.js";
import { drawRace } from "./charts.js";
import { createButton, createButtonRow, createElement, formatScore, getById, replaceContent, withErrorHandling } from "./dom.js";
import { getBudget, getRecommendation } from "./forecast.js";

const POLL_MS = 300;
const waitForNextPoll = () => new Promise((resolve) => setTimeout(resolve, POLL_MS));

export function createModelButtons(id) {
  const predict = withErrorHandling(async ({ target }) => {
    const [file] = target.files;
    if (!file) return;
    const row = target.closest(".row");
    for (const note of row.parentElement.querySelectorAll(":scope > .note")) note.remove();
    const response = await downloadFile("predictions.csv", `models/${id}/predictions`, toFormData({ file })).finally(() => (target.value = ""));
    const warnings = JSON.parse(response.headers.get("Curvecast-Warnings") ?? "[]");
    row.after(...warnings.map((text) => createElement("div", { className: "note", role: "alert" }, text)));
  });
  return [
    createButton("Model", () => downloadFile("model.curvecast", `models/${id}/file`)),
    createButton("Report", () => downloadFile("report.html", `models/${id}/report?format=html`)),
    createElement("label", { className: "picker" }, "Predict a file…", createElement("input", { type: "file", onchange: predict })),
  ];
}

function setRunning(running) {
  for (const control of getById("budget").elements) control.disabled = running;
  Object.assign(getById("stop"), { hidden: !running, disabled: false });
  getById("source").inert = running;
  getById(running ? "stop" : "train").focus();
}

function showStatus(text, ...controls) {
  getById("outcome").hidden = false;
  replaceContent(getById("outcome"), createButtonRow(createElement("strong", { className: "grow" }, text), ...controls));
}

async function pollJob(job, recommendation) {
  getById("chart-title").textContent = "Measured curves";
  getById("chart-hint").textContent = "Solid lines are measured, over all the folds. Dotted lines are their forecasts.";
  while (!job.finished_at) {
    showStatus(job.status === "queued" ? "Waiting for a worker…" : `Training: ${job.done} candidates so far…`);
    drawRace(getById("chart"), recommendation, job.result?.tried ?? []);
    await waitForNextPoll();
    job = await requestJson("GET", `jobs/${job.id}`).catch((error) => (error.isRetryable ? job : Promise.reject(error)));
  }
  if (!job.model_id) throw new Error(job.error ?? "Training was stopped before it had a model.");
  const report = await requestJson("GET", `models/${job.model_id}/report`);
  drawRace(getById("chart"), recommendation, report.tried);
  const score = report.validation_score === null ? "undefined" : formatScore(report.validation_score, report.metric, 4);
  showStatus(`A blend of ${report.recipe.members.length}, from ${report.tried.length} tried: ${report.metric} ${score} on held-out rows.`, ...createModelButtons(job.model_id));
}

async function runTraining() {
  const job = await requestJson("POST", "jobs", { kind: "train", ...getBudget() });
  getById("stop").onclick = withErrorHandling(() => requestJson("POST", `jobs/${job.id}/cancel`));
  setRunning(true);
  try {
    await pollJob(job, getRecommendation());
  } catch (error) {
    getById("outcome").hidden = true;
    throw error;
  } finally {
    setRunning(false);
  }
}

export function initialize() {
  getById("budget").onsubmit = withErrorHandling(runTraining);
}
