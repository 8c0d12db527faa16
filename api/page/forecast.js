// The budget controls, the ranking and the forecast curves.

import { requestJson, toFormData } from "./api.js";
import { drawForecast, getColour } from "./charts.js";
import { createButton, createElement, createOptions, createTable, formatDuration, formatScore, getById, replaceContent, showError, withErrorHandling } from "./dom.js";
import { getDataset, onDatasetChange } from "./source.js";

const TIME_LIMITS = [2, 3, 5, 10, 20, 30, 60, 120, 300, 600, 1800, 3600, 7200, 28800];
const CORE_COUNTS = [1, 2, 4, 8, 16, 32, 64, 128];
const METRICS = {
  classification: ["default", "roc_auc", "log_loss", "accuracy", "balanced_accuracy", "f1", "mcc", "auprc"],
  regression: ["default", "rmse", "mae", "r2", "rmsle", "mape"],
};
let recommendation = null;
let latestRequestId = 0;

export const getRecommendation = () => recommendation;

export function getBudget() {
  const metric = getById("metric").selectedIndex ? getById("metric").value : undefined;
  return { dataset_id: getDataset().id, cores: CORE_COUNTS[getById("cores").value], time_limit: TIME_LIMITS[getById("time").value], metric };
}

async function updateRecommendation() {
  const budget = getBudget();
  const requestId = ++latestRequestId;
  getById("cores").ariaValueText = getById("cores-shown").value = budget.cores;
  getById("time").ariaValueText = getById("time-shown").value = formatDuration(budget.time_limit);
  const result = await requestJson("POST", "recommendations", toFormData(budget));
  if (requestId !== latestRequestId) return; // A newer request has superseded this one.
  recommendation = result;
  getById("workbench").hidden = false;
  getById("notes").replaceChildren(...recommendation.warnings.map((text) => createElement("div", { className: "note" }, text)));
  showSummary(recommendation);
  selectEntry(recommendation.ranking[0]);
}

const formatValue = (value) => formatScore(value, recommendation.metric);
const formatInterval = ({ value, low, high }) => `${formatValue(value)} (${formatValue(low)}–${formatValue(high)})`;
const formatSigned = (value) => formatScore(value, recommendation.metric, 3, "exceptZero");

function showDatasetForecast() {
  getById("metric").replaceChildren(...createOptions(METRICS[getDataset().dataset.task], getById("metric").value));
  updateRecommendation().catch(showError);
}

function showSummary({ blend, baseline_score, metric, more_rows }) {
  getById("blend").textContent = `Train is forecast to reach ${metric} ${formatInterval(blend.score)}.`;
  const baseline = baseline_score === null ? "" : `A constant prediction scores ${formatValue(baseline_score)}. `;
  const scores = more_rows.map(({ rows, score }) => `${formatInterval(score)} on ${rows.toLocaleString("en")} rows`);
  getById("blend-hint").textContent = `${baseline}With more data, #1 is extrapolated to ${scores.join(", and ")}.`;
}

function selectEntry(selected) {
  const ranking = createTable(["", "learner", recommendation.metric, "minus #1", "time", "best"], recommendation.ranking.map(createEntryRow));
  recommendation.ranking.forEach((entry, index) => {
    ranking.tBodies[0].rows[index].className = entry === selected ? "selected" : entry.fits ? "" : "over-budget";
  });
  replaceContent(getById("ranking"), ranking);
  getById("chart-title").textContent = "Forecast curves";
  getById("chart-hint").textContent = "The black line is the blend. Each dot is where a learner would stop. The band is the 80% interval of its score.";
  getById("code-title").textContent = `Train blends the top candidates. To train only #${selected.rank} from the command line:`;
  getById("code").textContent = selected.code;
  drawForecast(getById("chart"), recommendation, selected);
}

function createEntryRow(entry) {
  const dot = createElement("span", { className: "dot" });
  dot.style.background = getColour(entry);
  const name = Object.assign(createButton([dot, entry.learner], () => selectEntry(entry), "name"), { title: JSON.stringify(entry.params) });
  const { value, low, high } = entry.score;
  return [
    entry.rank,
    name,
    [`${formatValue(value)} `, createElement("small", {}, `${formatValue(low)}–${formatValue(high)}`)],
    createElement("small", {}, entry.rank > 1 ? `${formatSigned(entry.difference.low)} to ${formatSigned(entry.difference.high)}` : ""),
    createElement("small", {}, formatDuration(entry.seconds.value)),
    entry.fits ? `${Math.round(100 * entry.chance_best)}%` : createElement("small", {}, "too slow"),
  ];
}

export function initialize() {
  Object.assign(getById("cores"), { max: CORE_COUNTS.length - 1, value: 0 });
  Object.assign(getById("time"), { max: TIME_LIMITS.length - 1, value: TIME_LIMITS.indexOf(30) });
  for (const id of ["cores", "time", "metric"]) getById(id).oninput = withErrorHandling(updateRecommendation);
  onDatasetChange(showDatasetForecast);
  fetch("ready").then((response) => response.json()).then(({ cores }) => {
    if (!getDataset()) getById("cores").value = Math.max(CORE_COUNTS.findLastIndex((coreCount) => coreCount <= cores), 0);
  }, () => {});
}
