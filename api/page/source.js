// The current dataset: its upload, columns and target.

import { requestJson, toFormData } from "./api.js";
import { createElement, createOptions, createTable, formatCount, getById, replaceContent, withErrorHandling } from "./dom.js";

const KINDS = ["number", "nominal", "boolean", "date", "text", "identifier", "constant"];
const MAX_COLUMNS = 300;
const datasetEvents = new EventTarget();
let dataset = null;
let rejectedFile = null;

export const getDataset = () => dataset;
export const onDatasetChange = (action) => datasetEvents.addEventListener("change", action);
const getFormOptions = () => Object.fromEntries(new FormData(getById("reading-form")));

// Return the stored options, with `missing_values` as the CSV record that the form and the server use.
function getReadOptions() {
  const { missing_values: values, ...options } = dataset.read_options;
  const quoteValue = (value) => (/[",]/.test(value) ? `"${value.replaceAll('"', '""')}"` : value);
  return values ? { ...options, missing_values: values.map(quoteValue).join(",") || "," } : options;
}

export function showDataset(newDataset) {
  dataset = newDataset;
  rejectedFile = null;
  const { rows, columns, classes, target, target_guessed, positive_class, task, task_reason } = dataset.dataset;
  getById("welcome").hidden = true;
  getById("source").classList.add("loaded");
  getById("drop-title").textContent = dataset.name;
  getById("drop-hint").textContent = [
    `${formatCount(rows)} rows, ${formatCount(columns)} columns${classes ? `, ${classes} classes` : ""}.`,
    task === "regression" && `The task is regression. ${task_reason}`,
    positive_class != null && `The positive class is “${positive_class}”.`,
    target_guessed && "The target is a guess.",
    dataset.private ? "Private." : "Shared.",
  ].filter(Boolean).join(" ");
  for (const input of getById("reading-form").elements) input.value = getReadOptions()[input.name] ?? "";
  getById("target").replaceChildren(...createOptions([...dataset.columns.map((column) => column.name), target], target));
  getById("columns").hidden = false;
  getById("columns-summary").textContent = `Check the columns (${formatCount(dataset.columns.filter((column) => column.used).length)} used)`;
  replaceContent(getById("columns-table"), createTable(["column", "kind", "missing", "used"], dataset.columns.slice(0, MAX_COLUMNS).map(createColumnRow)));
  datasetEvents.dispatchEvent(new Event("change"));
}

function createColumnRow({ name, kind, missing, used }) {
  const { kinds = {}, ignore = [] } = dataset.read_options;
  const others = ignore.filter((ignored) => ignored !== name);
  const setKind = withErrorHandling(({ target }) => updateReadOptions({ kinds: { ...kinds, [name]: target.value } }));
  const setUsed = withErrorHandling(({ target }) => updateReadOptions({ ignore: target.checked ? others : [...others, name] }));
  const disabled = ["identifier", "constant"].includes(kind) && !ignore.includes(name);
  return [
    name,
    createElement("select", { ariaLabel: `Kind of ${name}`, onchange: setKind }, createOptions(KINDS, kind)),
    formatCount(missing),
    createElement("input", { type: "checkbox", checked: used, disabled, ariaLabel: `Use ${name}`, onchange: setUsed }),
  ];
}

async function updateReadOptions(overrides) {
  const entries = Object.entries({ ...getReadOptions(), ...overrides }).filter(([, value]) => value !== "");
  try {
    showDataset(await requestJson("PUT", `datasets/${dataset.id}/options`, Object.fromEntries(entries)));
  } catch (error) {
    showDataset(dataset); // Reset the controls to the options in effect.
    throw error;
  }
}

async function uploadFile(file, fields = {}) {
  if (!file) return;
  const title = getById("drop-title");
  const previousTitle = title.textContent;
  title.textContent = `Reading ${file.name}…`;
  try {
    const sharing = getById("share").checked ? { private: "false" } : {};
    showDataset(await requestJson("POST", "datasets", toFormData({ ...fields, ...sharing, file })));
    getById("share").checked = false; // Sharing is chosen for each file.
  } catch (error) {
    // Open the read options, since the message may name one that fixes the error.
    [rejectedFile, title.textContent, getById("reading").open] = [file, previousTitle, !error.needsKey];
    throw error;
  }
}

export function initialize() {
  const dropZone = getById("drop");
  const getUploadFields = () => (dataset ? {} : getFormOptions());
  getById("file").onchange = withErrorHandling(({ target }) => uploadFile(target.files[0], getUploadFields()).finally(() => (target.value = "")));
  dropZone.ondragleave = () => dropZone.classList.remove("over");
  dropZone.ondragover = (event) => {
    event.preventDefault();
    dropZone.classList.add("over");
  };
  dropZone.ondrop = (event) => {
    event.preventDefault();
    dropZone.classList.remove("over");
    const [file] = event.dataTransfer.files;
    withErrorHandling(() => uploadFile(file, getUploadFields()))();
  };
  getById("target").onchange = withErrorHandling(({ target }) => updateReadOptions({ target: target.value, task: "", positive_class: "" }));
  getById("reading-form").onsubmit = withErrorHandling(() =>
    rejectedFile || !dataset ? uploadFile(rejectedFile, getFormOptions()) : updateReadOptions(getFormOptions()));
}
