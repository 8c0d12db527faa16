// DOM helpers. Every string becomes a text node, so user input is never parsed as HTML.

export const getById = (id) => document.getElementById(id);

export function createElement(tag, properties = {}, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children.flat().filter((child) => child != null && child !== false));
  return node;
}

export function createTable(headers, rows, emptyMessage = "None yet.") {
  if (!rows.length) return createElement("p", { className: "hint" }, emptyMessage);
  const createRow = (tag, cells) => createElement("tr", {}, cells.map((cell) => createElement(tag, {}, cell)));
  const head = createElement("thead", {}, createRow("th", headers));
  return createElement("table", {}, head, createElement("tbody", {}, rows.map((cells) => createRow("td", cells))));
}

export function createOptions(values, selected) {
  return values.map((value) => createElement("option", { value, selected: value === selected }, value));
}

export const createButton = (label, action, className = "secondary") =>
  createElement("button", { type: "button", className, onclick: withErrorHandling(action) }, label);

export const createButtonRow = (...children) => createElement("div", { className: "row" }, children);

// Replacing the children loses the keyboard focus, so restore it to the control at the same index.
export function replaceContent(container, ...children) {
  const getControls = () => [...container.querySelectorAll("button, input, select")];
  const index = getControls().indexOf(document.activeElement);
  container.replaceChildren(...children);
  getControls()[index]?.focus();
}

export function showError(error) {
  getById("error").textContent = error?.message ?? "";
  getById("error").hidden = !error;
  if (error?.needsKey) getById("key-form").hidden = false;
}

export function withErrorHandling(action) {
  return async (event) => {
    if (event?.type === "submit") event.preventDefault();
    showError(null);
    await Promise.resolve(event).then(action).catch(showError);
  };
}

export const formatCount = (number) => number.toLocaleString("en");
export const formatDate = (timestamp) => new Date(timestamp).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });

// These are as large or as small as the target, so they need significant digits.
export const ERROR_METRICS = ["rmse", "mae", "rmsle", "mape"];

export function formatScore(value, metric, decimals = 3, signDisplay = "auto") {
  const isExtreme = Math.abs(value) >= 1e9 || (value !== 0 && Math.abs(value) < 1e-4);
  const digits = ERROR_METRICS.includes(metric)
    ? { maximumSignificantDigits: decimals + 1, notation: isExtreme ? "scientific" : "standard" }
    : { minimumFractionDigits: decimals, maximumFractionDigits: decimals };
  return value.toLocaleString("en", { ...digits, signDisplay });
}

export function formatDuration(seconds) {
  const [size, unit] = seconds >= 3600 ? [3600, "h"] : seconds >= 60 ? [60, "min"] : [1, "s"];
  return `${Number((seconds / size).toPrecision(2))} ${unit}`;
}

export function formatBytes(size) {
  return size < 2 ** 20 ? `${Math.ceil(size / 1024)} kB` : `${formatCount(Math.round(size / 2 ** 20))} MB`;
}
