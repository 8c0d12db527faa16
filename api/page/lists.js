// The lists of datasets, jobs and models.

import { requestJson } from "./api.js";
import { createButton, createButtonRow, createElement, createTable, formatBytes, formatCount, formatDate, formatScore, getById, replaceContent } from "./dom.js";
import { showDataset } from "./source.js";
import { createModelButtons } from "./training.js";

const PAGE_SIZE = 20;

export const formatProgress = (job) => (job.total ? `${job.done} of ${job.total}` : job.done || "");
export const createCancelButton = (job, refresh) =>
  !job.finished_at && createButton("Cancel", () => requestJson("POST", `jobs/${job.id}/cancel`).then(refresh));

const createDeleteButton = (route, message, refresh) =>
  createButton("Delete", () => confirm(message) && requestJson("DELETE", route).then(refresh));

function formatDeletionPrompt(name, isPrivate) {
  const retained = isPrivate
    ? "It is private, so the meta-store has nothing about it."
    : "It is shared: if it was measured, its file name, shape, statistics and learning curves stay in the meta-store.";
  return `Delete ${name}, its models and its jobs' results? ${retained}`;
}

async function openDataset(id) {
  const dataset = await requestJson("GET", `datasets/${id}`);
  getById("forecast-view").hidden = false; // Plotly measures the container when it draws.
  location.hash = "forecast";
  showDataset(dataset);
}

const LISTS = {
  datasets: {
    headers: ["name", "rows", "columns", "target", "size", "added", "sharing", ""],
    createRow: ({ id, name, dataset, size_bytes, created_at, private: isPrivate }, refresh) => [
      name, formatCount(dataset.rows), formatCount(dataset.columns), dataset.target, formatBytes(size_bytes), formatDate(created_at), isPrivate ? "private" : "shared",
      createButtonRow(createButton("Open", () => openDataset(id)), createDeleteButton(`datasets/${id}`, formatDeletionPrompt(name, isPrivate), refresh)),
    ],
  },
  jobs: {
    headers: ["kind", "status", "progress", "cores", "submitted", ""],
    createRow: (job, refresh) => [job.kind, job.status, formatProgress(job), job.cores, formatDate(job.created_at), job.error ?? createCancelButton(job, refresh)],
  },
  models: {
    headers: ["table", "learner", "score", "size", "trained", ""],
    createRow: ({ id, name, summary, size_bytes, created_at }, refresh) => [
      name, summary.learner, `${summary.metric} ${summary.validation_score === null ? "" : formatScore(summary.validation_score, summary.metric, 4)}`, formatBytes(size_bytes), formatDate(created_at),
      createButtonRow(...createModelButtons(id), createDeleteButton(`models/${id}`, "Delete this model?", refresh)),
    ],
  },
};
const offsets = { datasets: 0, jobs: 0, models: 0 };

export async function showList(name) {
  const { headers, createRow } = LISTS[name];
  const { items, total } = await requestJson("GET", `${name}?limit=${PAGE_SIZE}&offset=${offsets[name]}`);
  const changePage = (delta) => showList(name, (offsets[name] += delta));
  if (!items.length && offsets[name]) return changePage(-PAGE_SIZE);
  const rows = items.map((item) => createRow(item, () => showList(name)));
  const newer = offsets[name] > 0 && createButton("Newer", () => changePage(-PAGE_SIZE));
  const older = offsets[name] + PAGE_SIZE < total && createButton("Older", () => changePage(PAGE_SIZE));
  const list = createElement("div", { className: "scroll" }, createTable(headers, rows));
  replaceContent(getById(`${name}-view`).querySelector(".list"), list, createButtonRow(newer, older));
}
