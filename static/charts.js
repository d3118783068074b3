// Draws each [data-chart] from the samples that come with the page.

import uPlot from "./vendor/uPlot.esm.js";

const HISTORY = "aenvd.history";
const HISTORY_SECONDS = 900;
const MIN_SPAN_SECONDS = 60;
const GAP_SECONDS = 90;
const HEIGHT = 170;
let wasStale = false;

const brief = (number) => Number(number.toPrecision(3)).toLocaleString("en");
const COUNT = { show: (value) => value.toLocaleString("en"), steps: [1, 2, 5].flatMap((n) => [0, 1, 2, 3, 4, 5, 6].map((p) => n * 10 ** p)) };
// A unit's `column` turns the samples into the values to plot. Without one, each sample's own value is plotted.
const UNITS = {
  count: COUNT,
  perMinute: { ...COUNT, column: growthInLastMinute },
  percent: { show: (value) => `${brief(value)}%` },
  seconds: { show: (value) => (value < 1 ? `${brief(value * 1000)} ms` : `${brief(value)} s`), column: meansSincePrevious },
  bytes: {
    steps: Array.from({ length: 50 }, (_, power) => 2 ** power),
    show(value) {
      const power = Math.floor(Math.log2(value || 1) / 10);
      return `${brief(value / 1024 ** power)} ${["B", "KiB", "MiB", "GiB", "TiB", "PiB"][power]}`;
    },
  },
};

/** Returns the samples to plot. A gateway keeps no history, so the overview's accumulate in sessionStorage. */
function currentSamples() {
  const { dataset } = document.getElementById("samples");
  const given = JSON.parse(dataset.samples);
  if (!("accumulates" in dataset)) return given;
  const [{ time }] = given;
  given[0].followsOutage = wasStale;
  wasStale = false;
  const earlier = JSON.parse(sessionStorage.getItem(HISTORY) ?? "[]");
  const history = [...earlier.filter((sample) => sample.time < time && sample.time > time - HISTORY_SECONDS), ...given];
  sessionStorage.setItem(HISTORY, JSON.stringify(history));
  return history;
}

/** Whether the time between two samples is unknown: it is long, the server was silent, or a node came, went or restarted. */
function isGap(before, after) {
  const hasRestarted = after.creates < before.creates || after.resumes < before.resumes;
  return after.time - before.time > GAP_SECONDS || after.followsOutage || after.nodes !== before.nodes || hasRestarted;
}

/** Inserts an empty sample into each gap between samples, so that the line breaks there. */
function withGaps(samples) {
  return samples.flatMap((sample, at) =>
    at && isGap(samples[at - 1], sample) ? [{ time: (samples[at - 1].time + sample.time) / 2 }, sample] : [sample],
  );
}

function ownValues(key, samples) {
  return samples.map((sample) => sample[key] ?? null);
}

/** Returns how much a counter grew from each sample to the next. That is null if a node came, went or restarted. */
function growths(samples, counterOf) {
  return samples.map((sample, at) => {
    const before = samples[at - 1];
    const growth = before && before.nodes === sample.nodes ? counterOf(sample) - counterOf(before) : NaN;
    return growth >= 0 ? growth : null;
  });
}

function growthInLastMinute(key, samples) {
  const steps = growths(samples, (sample) => sample[key]);
  let first = 0;
  let sum = 0;
  return samples.map((sample, at) => {
    sum += steps[at];
    while (samples[first].time <= sample.time - 60) sum -= steps[first++];
    return steps[at] === null ? null : sum;
  });
}

/** Each sample has a cumulative [total, count] pair. */
function meansSincePrevious(key, samples) {
  const [totals, counts] = [0, 1].map((part) => growths(samples, (sample) => sample[key]?.[part]));
  return counts.map((count, at) => (count && totals[at] !== null ? totals[at] / count : null));
}

const clock = (time, withSeconds) => new Date(time * 1000).toTimeString().slice(0, withSeconds ? 8 : 5);

class Chart {
  constructor(figure) {
    const { unit, series, minTop } = JSON.parse(figure.dataset.chart);
    const { show, steps, column = ownValues } = UNITS[unit];
    const frame = figure.querySelector(".plot");
    const entries = [...figure.querySelectorAll(".legend li")];
    const swatch = (at) => getComputedStyle(entries[at].firstChild).color;
    const axis = {
      font: `11px ${getComputedStyle(figure).fontFamily}`,
      stroke: () => getComputedStyle(frame).color,
      grid: { stroke: () => getComputedStyle(figure).borderTopColor, width: 1 },
      ticks: { show: false },
    };
    const isSparse = unit === "seconds";
    const showValues = ({ data, cursor }) => {
      entries.forEach((entry, at) => {
        const values = data[at + 1] ?? [];
        const index = cursor.idx ?? values.findLastIndex((point) => point != null);
        if (values[index] == null) entry.lastChild.textContent = "–";
        // A sparse line's last value may be minutes old, so it is shown with its time.
        else entry.lastChild.textContent = show(values[index]) + (isSparse ? ` at ${clock(data[0][index], true)}` : "");
      });
    };
    const lines = series.map((_, at) => ({
      stroke: () => swatch(at),
      fill: at || isSparse ? undefined : () => swatch(at).replace("rgb(", "rgba(").replace(")", ", 0.1)"),
      width: 1.75,
      spanGaps: isSparse,
      points: { show: (plot) => isSparse || plot.data[0].length < 2, size: 6, fill: () => swatch(at) },
    }));
    const options = {
      width: frame.clientWidth,
      height: HEIGHT,
      padding: [8, 16, 0, 0],
      legend: { show: false },
      cursor: { y: false, drag: { x: false }, points: { show: false } },
      scales: {
        x: { range: ({ data: [times] }) => [Math.min(times[0], times.at(-1) - MIN_SPAN_SECONDS), times.at(-1)] },
        y: { range: (_plot, _lowest, highest) => [0, Math.max((highest ?? 0) * (unit === "percent" ? 1 : 1.1), minTop)] },
      },
      axes: [
        { ...axis, grid: { show: false }, size: 26, space: 80, values: (_plot, times, _axis, _space, step) => times.map((time) => clock(time, step < 60)) },
        { ...axis, size: 66, incrs: steps?.toSorted((a, b) => a - b), values: (_plot, values) => values.map(show) },
      ],
      series: [{}, ...lines],
      hooks: { setCursor: [showValues], setData: [showValues] },
    };
    this.columnsOf = (samples) => series.map(([, key]) => column(key, samples));
    this.plot = new uPlot(options, [[], ...series.map(() => [])], frame);
    new ResizeObserver(() => this.plot.setSize({ width: frame.clientWidth, height: HEIGHT })).observe(frame);
    document.addEventListener("themechange", () => this.plot.redraw(false));
  }

  show(samples) {
    if (samples.length) this.plot.setData([samples.map((sample) => sample.time), ...this.columnsOf(samples)]);
  }
}

const charts = [...document.querySelectorAll("[data-chart]")].map((figure) => new Chart(figure));

function draw() {
  const samples = withGaps(currentSamples());
  for (const chart of charts) chart.show(samples);
}

if (charts.length) {
  draw();
  document.addEventListener("refreshed", draw);
  document.addEventListener("stale", () => (wasStale = true));
}
