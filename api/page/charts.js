// Plotly charts. Plotly parses HTML tags in labels, so they must contain no user input.

import { ERROR_METRICS, formatDuration } from "./dom.js";

export const COLOURS = ["#2458d3", "#e0700d", "#119169", "#b8338a", "#7a55d6", "#0e8fb0"];
const GREY = "#c3cbd8";
const CONFIG = { displayModeBar: false, responsive: true };
const TICKS = [0.001, 0.01, 0.1, 1, 10, 60, 600, 3600, 36000];

function createLayout(xaxis, yaxis) {
  const axis = { gridcolor: "#edf0f5", zeroline: false, fixedrange: true, automargin: true };
  return {
    margin: { l: 50, r: 12, t: 22, b: 42 },
    font: { family: "system-ui, sans-serif", size: 12, color: "#5a6677" },
    showlegend: false,
    hovermode: "closest",
    xaxis: { ...axis, ...xaxis },
    yaxis: { ...axis, ...yaxis },
  };
}

function createTrace(points, name, style, field = "score") {
  const hovertemplate = `${name}<br>%{y:.4f} after %{x:.3~r} s<extra></extra>`;
  return { x: points.map((point) => point.seconds), y: points.map((point) => point[field]), mode: "lines", hovertemplate, ...style };
}

function createBand(points, colour) {
  const boundary = { line: { width: 0 }, hovertemplate: null, hoverinfo: "skip" };
  const fill = { fill: "tonexty", fillcolor: `${colour}22` };
  return [createTrace(points, "", boundary, "low"), createTrace(points, "", { ...boundary, ...fill }, "high")];
}

function drawScores(node, traces, recommendation, scores) {
  const [low, high] = [Math.min(...scores), Math.max(...scores)];
  const margin = (high - low) / 10 || 0.01;
  const starts = traces.map((trace) => trace.x[0]).filter(Boolean);
  const [first, limit] = [Math.min(...starts, recommendation.time_limit / 10), recommendation.time_limit];
  const xaxis = { type: "log", title: { text: "training time" }, tickvals: TICKS, ticktext: TICKS.map(formatDuration) };
  xaxis.range = [Math.log10(Math.max(first, 0.001)) - 0.1, Math.log10(limit) + 0.35];
  Plotly.react(node, traces, {
    ...createLayout(xaxis, { title: { text: recommendation.metric }, range: [low - margin, high + margin] }),
    shapes: [{ type: "line", x0: limit, x1: limit, yref: "paper", y0: 0, y1: 1, line: { color: "#1b2430", width: 1.5, dash: "dash" } }],
    annotations: [{ x: Math.log10(limit), y: 1, yref: "paper", yanchor: "bottom", showarrow: false, text: `limit ${formatDuration(limit)}` }],
  }, CONFIG);
}

export const getColour = (entry) => COLOURS[entry.rank - 1] ?? GREY;

export function drawForecast(node, recommendation, selected) {
  const visible = recommendation.ranking.filter((entry) => entry.rank <= COLOURS.length || entry === selected);
  const traces = createBand(selected.curve, getColour(selected));
  for (const entry of visible.reverse()) {
    const [name, color] = [`${entry.rank}. ${entry.learner}`, getColour(entry)];
    traces.push(createTrace(entry.curve, name, { line: { color, width: entry === selected ? 3 : 1.6 } }));
    const operatingPoint = { seconds: entry.seconds.value, score: entry.score.value };
    traces.push(createTrace([operatingPoint], name, { mode: "markers", marker: { color, size: 10, line: { color: "#fff", width: 1.5 } } }));
  }
  const { curve: blendCurve, score: blendScore } = recommendation.blend;
  traces.push(createTrace(blendCurve, "blend", { line: { color: "#1b2430", width: 3 } }));
  // A model with one step has no curve, so its interval is drawn as an error bar.
  const { value, low, high } = selected.score;
  const error_y = { array: [high - value], arrayminus: [value - low], color: getColour(selected), thickness: 1.5 };
  traces.push({ x: [selected.seconds.value], y: [value], error_y, mode: "lines", hoverinfo: "skip" });
  const tailScores = visible.flatMap((entry) => entry.curve.slice(entry.curve.length / 3).map((point) => point.score));
  drawScores(node, traces, recommendation, [...tailScores, low, high, blendScore.value, ...visible.map((entry) => entry.score.value)]);
}

export function drawRace(node, recommendation, trials) {
  const sign = ["log_loss", ...ERROR_METRICS].includes(recommendation.metric) ? 1 : -1;
  const getBestLoss = (trial) => Math.min(...trial.curve.map((point) => sign * point.score));
  const ranked = trials.filter((trial) => trial.curve.length).sort((a, b) => b.weight - a.weight || getBestLoss(a) - getBestLoss(b));
  if (!ranked.length) return;
  const topTrials = ranked.slice(0, COLOURS.length);
  const traces = ranked.slice(COLOURS.length).map((trial) => createTrace(trial.curve, trial.learner, { line: { color: GREY, width: 1 } }));
  topTrials.forEach((trial, index) => {
    const color = COLOURS[index];
    const marker = { color, symbol: "circle-open", size: 5 };
    traces.push(createTrace(trial.forecast, `${trial.learner}, forecast`, { mode: "lines+markers", marker, line: { color, width: 1.2, dash: "dot" } }));
    traces.push(createTrace(trial.curve, `${trial.learner}, measured`, { mode: "lines+markers", marker: { color, size: 6 }, line: { color, width: 2.2 } }));
  });
  const scores = topTrials.flatMap((trial) => [...trial.curve.slice(trial.curve.length / 3), ...trial.forecast.slice(-3)].map((point) => point.score));
  drawScores(node, traces, recommendation, scores);
}

export function drawShapes(node, shapes) {
  const marker = { color: `${COLOURS[0]}88`, size: shapes.map((shape) => 4 + 2 * Math.log2(shape.classes || 1)) };
  const hovertemplate = "%{x:,} rows, %{y:,} columns<extra></extra>";
  const trace = { x: shapes.map((shape) => shape.rows), y: shapes.map((shape) => shape.columns), mode: "markers", marker, hovertemplate };
  const axis = (text) => ({ type: "log", dtick: 1, title: { text } });
  Plotly.react(node, [trace], createLayout(axis("rows"), axis("columns")), CONFIG);
}
