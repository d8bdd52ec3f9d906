// Draws each element that has `data-plot`, with uPlot. Drag to zoom, and double-click to see all again.
"use strict";

const drawnPlots = new Map();
const FEW_POINTS = 30;

function drawPlots() {
  for (const [element, chart] of drawnPlots) {
    if (!element.isConnected) {
      chart.destroy();
      drawnPlots.delete(element);
    }
  }
  for (const element of document.querySelectorAll("[data-plot]")) {
    if (!drawnPlots.has(element)) drawnPlots.set(element, drawPlot(element, JSON.parse(element.dataset.plot)));
  }
}

function drawPlot(element, plot) {
  const colour = (name) => () => getComputedStyle(element).getPropertyValue(name);
  const shown = (value) => value.toLocaleString("en", { maximumSignificantDigits: 4 });
  const lines = Object.entries(plot.lines);
  const series = lines.map(([label, points], index) => {
    const style = plot.styles?.[index] ?? { colour: index, is_dashed: false };
    const stroke = colour(`--c${style.colour}`);
    return {
      label,
      stroke,
      width: 1.8,
      dash: style.is_dashed ? [6, 5] : [],
      spanGaps: true,
      points: { show: points.length <= FEW_POINTS, size: 5, fill: stroke },
      value: (_, value) => (value == null ? "" : shown(value)),
    };
  });
  const axis = { stroke: colour("--soft"), grid: { stroke: colour("--line"), width: 1 }, ticks: { show: false } };
  const wholeSteps = [0, 1, 2, 3, 4, 5, 6, 7].flatMap((power) => [1, 2, 5].map((factor) => factor * 10 ** power));
  const options = {
    ...sizeOf(element),
    scales: { x: { time: false }, y: plot.from_zero ? { range: (_, low, high) => [0, high * 1.05 || 1] } : {} },
    series: [{ label: "step", value: (_, step) => step?.toLocaleString("en") ?? "" }, ...series],
    legend: { markers: { dash: (_, index) => (series[index - 1].dash.length ? "dashed" : "solid") } },
    axes: [
      { ...axis, size: 28, incrs: wholeSteps, space: 70, grid: { show: false } },
      { ...axis, size: 64, values: (_, marks) => marks.map(shown) },
    ],
  };
  // The lines have points at different steps.
  const data = uPlot.join(lines.map(([, points]) => [points.map(([step]) => step), points.map(([, value]) => value)]));
  return new uPlot(options, data, element);
}

function sizeOf(element) {
  return { width: element.clientWidth, height: 210 };
}

addEventListener("resize", () => drawnPlots.forEach((chart, element) => chart.setSize(sizeOf(element))));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => drawnPlots.forEach((chart) => chart.redraw()));
