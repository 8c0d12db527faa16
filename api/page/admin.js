// The admin view: meta-store coverage, workers, campaigns and selector versions.

import { requestJson } from "./api.js";
import { drawShapes } from "./charts.js";
import { createButton, createElement, createTable, formatCount, formatDate, getById, replaceContent, withErrorHandling } from "./dom.js";
import { createCancelButton, formatProgress } from "./lists.js";

export async function showAdmin() {
  const [overview, versions] = await Promise.all([requestJson("GET", "admin/overview"), requestJson("GET", "admin/selectors")]);
  const fillTable = (id, headers, rows) => replaceContent(getById(id), createTable(headers, rows));
  getById("admin-content").hidden = false;
  drawShapes(getById("shapes"), overview.shapes);
  fillTable("coverage", ["learner", "tables", "runs", "censored"], overview.learners.map((coverage) => [coverage.learner, ...[coverage.tables, coverage.runs, coverage.censored].map(formatCount)]));
  fillTable("workers", ["node", "cores", "in use"], overview.workers.map((worker) => [worker.name, worker.cores, worker.leased_cores]));
  fillTable("campaigns", ["started", "status", "tables", ""], overview.campaigns.map((job) => [formatDate(job.created_at), job.status, formatProgress(job), createCancelButton(job, showAdmin)]));
  fillTable("selectors", ["version", "created", "tables", "runs", "check", ""], versions.map(createVersionRow));
}

function createVersionRow({ version, created_at, summary, active }) {
  const activate = () => requestJson("POST", `admin/selectors/${version}/activate`).then(showAdmin);
  const state = active ? createElement("strong", {}, "active") : createButton("Activate", activate);
  return [version, formatDate(created_at), formatCount(summary.tables), formatCount(summary.runs), summary.verdict, state];
}

export function initialize() {
  getById("campaign").onclick = withErrorHandling(() => requestJson("POST", "admin/campaigns", { retrain: true }).then(showAdmin));
  getById("retrain").onclick = withErrorHandling(() => requestJson("POST", "admin/retrain").then(() => (location.hash = "jobs")));
}
